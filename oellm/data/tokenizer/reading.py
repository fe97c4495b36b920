"""A tokenizer's files as Transformers reads them. Transformers itself is asked where oellm cannot be sure."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from oellm.data.tokenizer import classes
from oellm.data.tokenizer.files import SETTINGS_FILES, VOCABULARY_FILES, Spec, read_settings, vocabulary, written_spec
from oellm.errors import UserError
from oellm.files import read_record, sha256_file, sha256_json, user_cache, write_record
from oellm.hub.transformers_process import REQUIREMENTS, has_transformers, run_with_transformers

_SCRIPT = Path(__file__).with_name("script.py")


class Reading(NamedTuple):
    spec: Spec
    settings: dict[str, Any]
    is_settled: bool = True  # False: the vocabulary is known, and the rules may be others.


def read_tokenizer(file: Path, as_written: bool = False) -> Reading:
    """`as_written` takes the vocabulary's file alone, as the first release of oellm did."""
    written, settings = written_spec(file), read_settings(file.parent)
    if written is not None:
        if as_written or file.name not in VOCABULARY_FILES:  # Transformers would not look at a file of that name.
            return Reading(written, settings)
        if name := classes.known_class(file, written, settings):
            defaults = classes.DEFAULT_TOKENS[name]
            if spec := classes.built_by(name, file, written, {**defaults, **settings}):
                ids = vocabulary(spec)
                return Reading(spec, {**{key: text for key, text in defaults.items() if text in ids}, **settings})
    place = _cache_place(file)
    answer = _remembered(place)
    if not answer and written is not None and not has_transformers():
        return Reading(classes.with_added_tokens(file, written, settings), settings, is_settled=False)
    if not answer:
        answer = ask_transformers(file)
        with contextlib.suppress(OSError):  # Without a cache, Transformers is asked again.
            place.parent.mkdir(parents=True, exist_ok=True)
            write_record(place, answer)
    return Reading(answer["spec"], {**settings, **answer["tokens"]})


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
