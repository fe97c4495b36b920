"""Reads a tokenizer's files as Transformers does. Transformers itself is asked where oellm cannot be sure."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from oellm.data.tokenizer import classes
from oellm.data.tokenizer.files import SETTINGS_FILES, VOCABULARY_FILES, Spec, read_settings, vocabulary, written_spec
from oellm.errors import UserError
from oellm.files import read_record, sha256_file, sha256_json, user_cache, write_record
from oellm.hub.transformers_process import REQUIREMENTS, has_transformers, run_with_transformers

_SCRIPT = Path(__file__).with_name("transformers_script.py")


class Definition(NamedTuple):
    """What a tokenizer's files amount to."""

    spec: Spec
    settings: dict[str, Any]
    is_settled: bool = True  # False: the vocabulary is known, and the rules may be others.


def read_tokenizer(file: Path, as_written: bool = False) -> Definition:
    """Read the tokenizer whose vocabulary is in `file`. `as_written` takes that file alone, without its class."""
    written = written_spec(file)
    settings = read_settings(file.parent)
    if written is not None:
        if as_written or file.name not in VOCABULARY_FILES:  # Transformers would not look at a file of that name.
            return Definition(written, settings)
        if definition := _of_known_class(file, written, settings):
            return definition

    cache_file = _cache_place(file)
    answer = _remembered(cache_file)
    if not answer:
        if written is not None and not has_transformers():
            return Definition(classes.with_added_tokens(file, written, settings), settings, is_settled=False)
        answer = ask_transformers(file)
        with contextlib.suppress(OSError):  # Without a cache, Transformers is asked again.
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            write_record(cache_file, answer)
    return Definition(answer["spec"], {**settings, **answer["tokens"]})


def _of_known_class(file: Path, written: Spec, settings: dict[str, Any]) -> Definition | None:
    name = classes.known_class(file, written, settings)
    if not name:
        return None
    defaults = classes.DEFAULT_TOKENS[name]
    spec = classes.built_by(name, file, written, {**defaults, **settings})
    if not spec:
        return None
    ids = vocabulary(spec)
    known_defaults = {key: text for key, text in defaults.items() if text in ids}
    return Definition(spec, {**known_defaults, **settings})


def ask_transformers(file: Path) -> dict[str, Any]:
    if file.suffix != ".model":
        return run_with_transformers(_SCRIPT, file, needed_for=f"The tokenizer in {file.parent}")
    try:
        return run_with_transformers(_SCRIPT, file, needed_for=f"The SentencePiece model {file}")
    except UserError as error:
        raise UserError(f"{error}. Or give the tokenizer.json that Transformers' save_pretrained writes.") from None


def _cache_place(file: Path) -> Path:
    files = [file, *(file.with_name(name) for name in ("merges.txt", *SETTINGS_FILES))]
    key = [REQUIREMENTS[0], {path.name: sha256_file(path) for path in files if path.is_file()}]
    return user_cache() / "tokenizers" / f"{sha256_json(key)}.json"


def _remembered(place: Path) -> dict[str, Any] | None:
    try:
        return read_record(place)
    except (OSError, UserError):
        return None
