"""A job file and its overrides, read into a `Job`. Flags beat the file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oellm.config.foreign import absorb
from oellm.config.job import COMMAND_LINE, MARKS, Job
from oellm.config.key import EntryError, Key
from oellm.config.known_keys import ALL_KEYS, SECTIONS, find_key
from oellm.config.overrides import split_arguments
from oellm.config.run_place import settle_run_folder
from oellm.config.schema import DECLARED_LATER
from oellm.config.toml_file import read_settings
from oellm.errors import UserError
from oellm.files import require_known_format

_OF_A_FROZEN_JOB = ("open_keys", *MARKS)


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    return job_from_arguments([str(path), *overrides])


def job_from_arguments(arguments: Sequence[str]) -> Job:
    """`arguments` are one job file and any overrides, in any order."""
    paths, flags = split_arguments(arguments)
    if len(paths) != 1:
        found = f"got {', '.join(paths)}" if paths else "got none"
        raise UserError(f"Give one job file, and overrides as --section.key=value; {found}.")
    job = Job(Path(paths[0]))
    document, job.lines = read_settings(job.path)
    job.is_resolved = "format_version" in document
    frozen = {name: document.pop(name) for name in _OF_A_FROZEN_JOB if job.is_resolved and name in document}
    written = _checked_values(job, document)
    job.origins = {**dict.fromkeys(written, str(job.path)), **dict.fromkeys(flags, COMMAND_LINE)}
    written.update(flags)
    ours = {name: value for name, value in written.items() if name in job.keys or name.startswith(DECLARED_LATER)}
    job.values.update(ours)
    absorb(job, {name: value for name, value in written.items() if name not in ours})
    _reopen(job, frozen)
    settle_run_folder(job)
    job.notes = tuple(job.warnings)
    return job


def _reopen(job: Job, frozen: dict[str, Any]) -> None:
    """A frozen job lists every key. It also says which ones its user left open, and where it came from."""
    try:
        open_keys = Key("open_keys", "list[str]", []).convert(frozen.get("open_keys", []))
    except ValueError as error:
        raise UserError(f"{job.path}: open_keys {error}") from None
    for name in open_keys:
        if not job.is_flag(name):
            job.origins.pop(name, None)
    for mark in MARKS:
        if frozen.get(mark):
            setattr(job, mark, True)


def _checked_values(job: Job, document: dict[str, Any]) -> dict[str, Any]:
    def mistake(name: str, problem: str, within: str = "") -> UserError:
        return UserError(f"{job.path}: {name} {problem}{job.lines.of(f'{name}.{within}')}")

    if "format_version" in document:
        require_known_format(job.path, document.pop("format_version"))
    values: dict[str, Any] = {}
    for name, value in _flatten(document):
        if name in values:
            raise mistake(name, "is set twice, in two spellings. Remove one.")
        if name in SECTIONS and name not in ALL_KEYS:
            raise mistake(name, f"must be a table, headed [{name}].")
        try:
            values[name] = find_key(name, str(job.path), job.lines.of(name)).convert(value)
        except ValueError as error:
            raise mistake(name, str(error), error.place if isinstance(error, EntryError) else "") from None
    return values


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for leaf, value in table.items():
        name = prefix + leaf.replace("-", "_")
        # `validation.dataloader` is a table to TorchTitan, and a loader's name to Titan-OELLM.
        if isinstance(value, dict) and (name in SECTIONS or (value and name not in ALL_KEYS)):
            yield from _flatten(value, f"{name}.")
        else:
            yield name, value
