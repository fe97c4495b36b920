"""Finds the files behind the names that a user gives, and divides them into equal shares of work."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oellm import console
from oellm.data.store.splits import ALL_SPLITS, TRAIN, splits_of
from oellm.data.store.walk import identity, matches
from oellm.data.text import hub
from oellm.data.text.archives import ARCHIVES
from oellm.data.text.file_names import data_files, format_by_name
from oellm.data.text.folders import Choice, Found, folder_files, is_output
from oellm.data.text.formats import Sniffed, settle_formats, sniff
from oellm.data.text.options import ReadOptions
from oellm.data.text.streams import RawFile
from oellm.errors import UserError
from oellm.hub.cache import is_hub_name

HOLD_SPLITS = (*ARCHIVES, "json")  # The formats of which one file may hold several splits.


@dataclass(frozen=True)
class Input:
    """One file to tokenize."""

    path: Path
    size: int
    modified_ns: int
    format: str
    splittable: bool  # Whether reading can begin in the middle.
    choice: Choice  # Among the files or splits inside it.
    original: Input | None = None  # The input that it seems to duplicate, and that is read in its stead.

    @property
    def source(self) -> RawFile:
        return RawFile(self.path, self.size)

    @property
    def recorded_format(self) -> str:
        return "copy" if self.original else self.format


@dataclass(frozen=True)
class Span:
    """The records of a file that begin within bytes [start, end)."""

    input: Input
    start: int
    end: int

    @property
    def text_end(self) -> float:
        """Where reading stops. A file that is read from its start may unpack to any size."""
        return self.end if self.input.splittable else math.inf


def find_inputs(
    names: Sequence[str],
    format: str | None,
    text_unit: str,
    subset: str | None,
    split: str | None,
    text_key: str = ReadOptions.text_key,
) -> list[Input]:
    """Return the files behind `names`, each once and with its format, in the order in which they are read."""
    choice = Choice(format, subset, split)
    options = ReadOptions(text_key, text_unit)
    paths = [Path(name).expanduser() for name in names]
    ignored = _swept_in_by_the_shell(paths, format)
    found = []
    for name, path in zip(names, paths):
        if path not in ignored:
            found += _expand(name, path, choice)
    _mention_mixed_splits([file.path for file in found if file.is_named], split)
    files = _each_once(found)
    looks = [sniff(_source(file.path), options) for file in files]
    inputs = [
        _describe(file, look, file_format, choice, text_unit, is_alone=len(files) == 1)
        for file, look, file_format in zip(files, looks, settle_formats(looks, format))
    ]
    for file, described in zip(files, inputs):
        if file.is_named and split not in (None, ALL_SPLITS) and described.format not in HOLD_SPLITS:
            raise UserError(f"--split chooses from a dataset, a folder or an archive, and {file.path} is not one.")
    return inputs


def share_out(inputs: Sequence[Input], chunk_bytes: int) -> list[list[Span]]:
    """Return the spans of each chunk. They follow from the files alone, never from workers or shards."""
    chunks: list[list[Span]] = []
    filled = chunk_bytes
    for file in inputs:
        count = 1
        if file.splittable:
            count = max(1, math.ceil(file.size / chunk_bytes))
        for number in range(count):
            span = Span(file, file.size * number // count, file.size * (number + 1) // count)
            if not chunks or filled + span.end - span.start > chunk_bytes:
                chunks.append([])
                filled = 0
            chunks[-1].append(span)
            filled += span.end - span.start
    return chunks


def _expand(name: str, path: Path, choice: Choice) -> list[Found]:
    if path.is_dir():
        return folder_files(path, choice)
    if not os.path.lexists(path) and is_hub_name(name) and format_by_name(path) is None:
        return list(map(Found, hub.download(name, choice.subset, choice.split)))
    if choice.subset:
        raise UserError(f"--subset chooses from a dataset or a folder, and {name} is not one.")
    if os.path.lexists(path):  # An existing name is taken as it is, so brackets in it are no pattern.
        return [Found(path, choice.split, is_named=True)]
    paths = matches(str(path))
    if not paths:
        raise UserError(f"{name} does not exist, and matches no file.")
    kept = set(_data_among(name, paths, choice.format))
    found = []
    for match in paths:
        if match not in kept:
            continue
        if match.is_dir():
            found += folder_files(match, choice)
        else:
            found.append(Found(match, choice.split, is_named=True))
    return found


def _data_among(owner: object, paths: list[Path], format: str | None) -> list[Path]:
    """Return the paths that may hold documents. If none does, as with `*/README.md`, all were meant."""
    folders = [path for path in paths if path.is_dir() and not is_output(path)]
    files = [path for path in paths if not path.is_dir()]
    data = folders + data_files(owner, files, format)
    return data or paths


def _swept_in_by_the_shell(named: list[Path], format: str | None) -> set[Path]:
    """Return the readme and the like of each folder whose entries are all named, as by `corpus/*`."""
    by_folder = defaultdict(list)
    for path in filter(os.path.lexists, named):
        by_folder[path.parent].append(path)
    ignored = set()
    for folder, paths in by_folder.items():
        if len(paths) == 1 or not os.access(folder, os.R_OK):
            continue
        entries = {name for name in os.listdir(folder) if not name.startswith(".")}
        if entries == {path.name for path in paths}:
            ignored |= set(paths) - set(_data_among(folder, paths, format))
    return ignored


def _mention_mixed_splits(paths: list[Path], split: str | None) -> None:
    """Warn of a test file among training files: files that are named, also by a pattern, are all read."""
    splits = splits_of([Path(path.name) for path in paths])
    others = [path for path, own_split in zip(paths, splits) if own_split not in (None, TRAIN)]
    if split is None and TRAIN in splits and others:
        console.warn(f"{others[0]} is named, so it is read with the training files. Name its folder to leave it out.")


def _each_once(found: list[Found]) -> list[Found]:
    files: dict[object, Found] = {}
    repeated = []
    for file in found:
        key = identity(file.path)
        if key in files:
            repeated.append(file.path)
        else:
            files[key] = file._replace(path=file.path.absolute())
    if repeated:
        console.warn(f"{len(repeated):,} file(s) are named more than once, such as {repeated[0]}. Each is read once.")
    return list(files.values())


def _source(path: Path) -> RawFile:
    if not os.path.exists(path):
        raise UserError(f"{path} is missing, or a link to nothing. Restore it, or remove the link.")
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the text to a file first.")
    return RawFile(path, path.stat().st_size)


def _describe(file: Found, look: Sniffed, format: str, choice: Choice, text_unit: str, is_alone: bool) -> Input:
    has_lines = format == "jsonl" or (format == "text" and text_unit == "line")
    has_groups = format == "parquet" or (format == "arrow" and look.is_arrow_file)
    inner = Choice()
    if format in HOLD_SPLITS:
        inner = Choice(choice.format, split=file.split, may_lack_split=not is_alone and not file.is_named)
    status = file.path.stat()
    splittable = look.is_plain_bytes and (has_lines or has_groups)
    return Input(file.path, status.st_size, status.st_mtime_ns, format, splittable, inner)
