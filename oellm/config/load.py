"""A job file and its `--section.key=value` overrides, read into a `Job`. Flags beat the file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oellm.config import foreign
from oellm.config.job import Job
from oellm.config.key import Key
from oellm.config.schema import KEYS
from oellm.config.toml_file import read_toml
from oellm.errors import UserError, suggestion
from oellm.files import require_known_format

COMMAND_LINE = "command line"
_ALL_KEYS = {**foreign.FOREIGN_KEYS, **KEYS}
_SECTIONS = {name.rsplit(".", depth)[0] for name in _ALL_KEYS for depth in (1, 2, 3)} | {"plugin"}


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    return job_from_arguments([str(path), *overrides])


def job_from_arguments(arguments: Sequence[str]) -> Job:
    """`arguments` are one job file and any overrides, in any order."""
    paths, flags = _split_arguments(arguments)
    if len(paths) != 1:
        found = f"got {', '.join(paths)}" if paths else "got none"
        raise UserError(f"Give one job file, and overrides as --section.key=value; {found}.")
    job = Job(Path(paths[0]))
    written = _read_file(job.path)
    job.origins = {**dict.fromkeys(written, str(job.path)), **dict.fromkeys(flags, COMMAND_LINE)}
    written.update(flags)
    for name, value in written.items():
        if name not in foreign.FOREIGN_KEYS:
            job.values[name] = value
    for name, value in written.items():
        if name in foreign.FOREIGN_KEYS:
            foreign.absorb(job, name, value)
    return job


def _find_key(name: str, origin: str) -> Key:
    if name in _ALL_KEYS:
        return _ALL_KEYS[name]
    section, _, leaf = name.rpartition(".")
    if section == "plugin":
        return Key(name, "any", None)
    misplaced = [known for known in KEYS if known.endswith(f".{leaf}")]
    siblings = {known.rpartition(".")[2] for known in KEYS if known.rpartition(".")[0] == section}
    if misplaced:
        hint = f" Did you mean {' or '.join(misplaced)}?"
    elif siblings:
        hint = suggestion(leaf, siblings).replace("mean ", f"mean {section}.")
    else:
        hint = suggestion(name, KEYS)
    raise UserError(f"{origin}: unknown key {name}.{hint or ' docs/job-file.md lists the keys.'}")


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for leaf, value in table.items():
        name = prefix + leaf.replace("-", "_")
        if isinstance(value, dict) and name not in _ALL_KEYS and (value or name in _SECTIONS):
            yield from _flatten(value, f"{name}.")
        else:
            yield name, value


def _read_file(path: Path) -> dict[str, Any]:
    document = read_toml(path)
    if "format_version" in document:
        require_known_format(path, document.pop("format_version"))
    values: dict[str, Any] = {}
    for name, value in _flatten(document):
        if name in values:
            raise UserError(f"{path}: {name} is set twice, in two spellings. Remove one.")
        if name in _SECTIONS:
            raise UserError(f"{path}: {name} must be a table, headed [{name}].")
        try:
            values[name] = _find_key(name, str(path)).convert(value)
        except ValueError as error:
            raise UserError(f"{path}: {name} {error}") from None
    return values


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    paths: list[str] = []
    flags: dict[str, Any] = {}
    waiting = list(arguments)
    while waiting:
        argument = waiting.pop(0)
        if not argument.startswith("--"):
            paths.append(argument)
            continue
        flag, equals, text = argument[2:].partition("=")
        name = flag.replace("-", "_")
        affirmed = name.replace(".no_", ".")
        if not equals and affirmed != name and affirmed in _ALL_KEYS and _ALL_KEYS[affirmed].kind == "bool":
            flags[affirmed] = False
            continue
        key = _find_key(name, COMMAND_LINE)
        try:
            flags[name] = key.parse(_take_words(key, [text] if equals else [], waiting))
        except ValueError as error:
            raise UserError(f"{COMMAND_LINE}: {name} {error}") from None
    return paths, flags


def _take_words(key: Key, words: list[str], waiting: list[str]) -> list[str]:
    """Move the arguments that are this flag's value from `waiting` to `words`."""
    if key.kind == "list[int]":
        while waiting and waiting[0].replace(",", "").isdigit():
            words.append(waiting.pop(0))
    elif key.kind == "bool" and not words:
        words.append(waiting.pop(0) if waiting and waiting[0].lower() in ("true", "false") else "true")
    elif not words and waiting and not waiting[0].startswith("--"):
        words.append(waiting.pop(0))
    if not words and key.kind == "any":
        words.append("true")
    if not words:
        raise ValueError(f"needs a value, as in --{key.name}=VALUE.")
    return words
