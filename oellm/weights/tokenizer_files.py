"""A tokenizer as its model was trained with it: the copy in a run folder, and the files of an export."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from oellm.data.tokenizer.classes import is_overruled
from oellm.data.tokenizer.files import Spec, optional_json, vocabulary
from oellm.data.tokenizer.rules import leading_ids, post_processor
from oellm.data.tokenizer.tokenizer import Tokenizer, find_tokenizer
from oellm.errors import UserError
from oellm.files import aside, remove_stale_drafts, sync
from oellm.run.checkpoint_folder import step_folders
from oellm.run.folder import RunFolder

_OWN_CLASS = '''\
"""Transformers replaces the rules of tokenizer.json by this model type's, unless the folder has a class of its own."""

from transformers import PreTrainedTokenizerFast


class AsWrittenTokenizer(PreTrainedTokenizerFast):
    pass
'''


def keep_model_files(run: RunFolder, tokenizer: Tokenizer) -> None:
    """Copy the tokenizer into the run folder, so that the model stays usable when the original is purged."""
    remove_stale_drafts(run.tokenizer)
    # Before its first checkpoint, a run may start again with another tokenizer.
    if step_folders(run.checkpoints) and _is_readable(run.tokenizer):
        return
    if tokenizer.file.resolve().is_relative_to(run.tokenizer.resolve()):
        return
    draft = aside(run.tokenizer)
    replaced = aside(run.tokenizer)
    draft.mkdir()
    try:
        write_tokenizer(tokenizer, tokenizer.spec(), draft)
        for file in draft.iterdir():
            sync(file)
        if run.tokenizer.exists():
            run.tokenizer.rename(replaced)
        draft.rename(run.tokenizer)
    finally:
        for folder in (draft, replaced):
            shutil.rmtree(folder, ignore_errors=True)


def write_tokenizer(tokenizer: Tokenizer, spec: Spec, folder: Path, context: int | None = None) -> None:
    """Write `tokenizer.json` and `tokenizer_config.json`, from which Transformers encodes as training did."""
    spec = {**spec, "padding": None, "truncation": None}
    tokens = {token_id: token for token, token_id in vocabulary(spec).items()}
    if tuple(leading_ids(spec)) != tokenizer.leading_ids:
        spec["post_processor"] = post_processor({tokens[token_id]: token_id for token_id in tokenizer.leading_ids})
    markers = {"eos_token": tokenizer.eos_id}
    if "bos_token" in tokenizer.settings or tokenizer.leading_ids:
        markers["bos_token"] = tokenizer.bos_id
    settings = {
        # Any other class rebuilds parts of the tokenizer, and may then split text as training did not.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **({"model_max_length": context} if context else {}),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **tokenizer.settings,
    }
    for name, token_id in markers.items():
        if token_id in tokens:
            _rename_marker(settings, name, tokens[token_id])
    if is_overruled(optional_json(folder / "config.json").get("model_type"), spec, settings):
        # Without trust_remote_code the class is not run, and Transformers takes `tokenizer_class`, which is the same.
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization.AsWrittenTokenizer"]}
        (folder / "tokenization.py").write_text(_OWN_CLASS, encoding="utf-8")
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "tokenizer.json", spec)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _rename_marker(settings: dict[str, Any], name: str, token: str) -> None:
    """Set `bos_token` or `eos_token`. A chat template that uses the name keeps the token that it was written for."""
    previous = settings.get(name)
    settings[name] = token
    if previous in (None, token):
        return

    def pinned(template: str) -> str:
        if name not in template:
            return template
        return f"{{% set {name} = {json.dumps(previous, ensure_ascii=False)} %}}{template}"

    templates = settings.get("chat_template")
    if isinstance(templates, list):
        settings["chat_template"] = [{**entry, "template": pinned(entry["template"])} for entry in templates]
    elif isinstance(templates, str):
        settings["chat_template"] = pinned(templates)


def _is_readable(folder: Path) -> bool:
    try:
        return folder.is_dir() and bool(find_tokenizer(str(folder)))
    except UserError:
        return False
