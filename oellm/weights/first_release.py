"""What the first release's checkpoints do not record, found in the files that their runs used."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from oellm import console
from oellm.data.store.corpus import Corpus, open_corpus
from oellm.data.store.markers import markers_of
from oellm.data.tokenizer.classes import with_added_tokens
from oellm.data.tokenizer.files import Spec, optional_json, read_settings, vocabulary
from oellm.data.tokenizer.tokenizer import Tokenizer, find_tokenizer
from oellm.errors import UserError
from oellm.run.checkpoint_folder import Saved
from oellm.weights import hugging_face
from oellm.weights.model_types import MODEL_TYPES
from oellm.weights.usage import Usage, declared_usage, filled_from, generation_in, trained_usage


def imported_context(saved: Saved, tokenizer_copy: Path) -> int:
    """Return the context length of the Hugging Face model that the run began from, or 0."""
    if not _is_imported(saved):
        return 0
    config = optional_json(tokenizer_copy / "config.json")
    if config.get("model_type") not in MODEL_TYPES:
        return 0
    return hugging_face.context_of(config)


def usage_of(
    saved: Saved, tokenizer: Tokenizer, context: int, parent: Usage | None, corpora: Sequence[Corpus]
) -> Usage:
    """Reconstruct the usage. `parent` is None if that model is gone. `corpora` may hold the run's data, moved."""
    tokenizer = replace(tokenizer, settings=filled_from(_original_settings(saved), tokenizer.settings))
    if not parent and _is_imported(saved):
        parent = declared_usage(tokenizer, context, generation_in(tokenizer.file.parent))
    bos_id = _trained_bos_id(saved, tokenizer, corpora)
    eos_ids = [source["eos_id"] for source in saved.identity["sources"].values()]
    return replace(trained_usage(tokenizer, context, bos_id, eos_ids, parent), began_unchecked=True)


def with_parents_added_tokens(spec: Spec, tokenizer: Tokenizer, vocab_size: int) -> Spec:
    """Add the tokens that `tokenizer.json` does not list, which the parent knew and the first release overlooked."""
    complete = with_added_tokens(tokenizer.file, spec, read_settings(tokenizer.file.parent))
    if max(vocabulary(complete).values()) >= vocab_size:
        return spec
    return complete


def _is_imported(saved: Saved) -> bool:
    """Whether the run began from another program's model, whose config files were then copied with its tokenizer."""
    return "model" in (saved.progress.parent or {})


def _trained_bos_id(saved: Saved, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> int | None:
    digests = [source["digest"] for source in saved.identity["sources"].values()]
    trained_on = [corpus for corpus in corpora if corpus.digest in digests]
    if not trained_on:
        trained_on = [corpus for corpus in _named_corpora(saved) if corpus.digest in digests]
    if trained_on:
        largest = max(trained_on, key=lambda corpus: sum(file.tokens for file in corpus.files))
        return markers_of(largest, tokenizer).bos_id
    if tokenizer.leading_ids:
        console.warn(
            f"The data of {saved.path} is gone, and it alone says whether documents began with a BOS. "
            "They are taken to have had none. If `tokenize` was given --bos, restore the data."
        )
    return None


def _named_corpora(saved: Saved) -> list[Corpus]:
    settings = saved.settings
    named = [settings["data.chunks_dir"], settings["data.data_prefix"]]
    named += [source["path"] for source in settings["data.sources"]]
    corpora = []
    for paths in filter(None, named):
        with contextlib.suppress(UserError, OSError):
            corpora.append(open_corpus(paths, settings["data.cache_dir"]))
    return corpora


def _original_settings(saved: Saved) -> dict[str, object]:
    """The run's copy of its tokenizer lacks the chat templates that were files of their own."""
    with contextlib.suppress(UserError, OSError):
        original = find_tokenizer(saved.settings["model.tokenizer_path"]).as_recorded(saved.identity["tokenizer"])
        if original.digest == saved.identity["tokenizer"]:
            return original.settings
    return {}
