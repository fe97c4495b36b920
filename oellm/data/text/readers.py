"""The texts in a span of an input, whatever its format, streamed."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from oellm import console
from oellm.data.store.splits import ALL_SPLITS, TRAIN, has_split, in_split, splits_of
from oellm.data.store.walk import natural_order
from oellm.data.text import copies, delimited, json_lines, json_values, plain
from oellm.data.text.archives import ARCHIVES, Members, open_members
from oellm.data.text.file_names import data_files
from oellm.data.text.folders import Choice
from oellm.data.text.formats import look_at, settle_formats
from oellm.data.text.inputs import HOLD_SPLITS, Input, Span
from oellm.data.text.options import ReadOptions
from oellm.data.text.records import Fault, Reading
from oellm.data.text.streams import Source
from oellm.errors import UserError

DEEPEST_ARCHIVE = 4


class Skip(NamedTuple):
    """A broken record, and where it is."""

    fault: Fault
    path: PurePath  # Of the input, or of the member of an archive.
    format: str


class _File(NamedTuple):
    source: Source
    format: str
    choice: Choice


def record_word(format: str) -> str:
    return {"parquet": "row", "arrow": "row", "json": "record"}.get(format, "line")


def is_misread(texts: int, faults: int) -> bool:
    """A file of which most records fail is not damaged: it is read in the wrong way."""
    return faults > max(texts, 1)


def misread_error(what: object, texts: int, faults: int, reason: str) -> UserError:
    return UserError(
        f"{what}: {faults:,} of {texts + faults:,} records cannot be read, which is too many for --skip-bad. "
        f"In the first, {reason}."
    )


def _records(format: str, reading: Reading) -> Iterator[str | Fault]:
    if format in ("parquet", "arrow"):
        from oellm.data.text import tables  # Arrow takes long to import, in every worker.

        return tables.parquet_texts(reading) if format == "parquet" else tables.arrow_texts(reading)
    return {"jsonl": json_lines, "json": json_values, "csv": delimited, "text": plain}[format].texts(reading)


def _file_of(file: Input) -> _File:
    return _File(file.source, file.format, file.choice)


class SpanReader:
    """Iterates over texts. For a broken record it calls `on_bad` instead.

    `by_name` has the inputs by their bare names. A member of an archive that is a copy of one of them is not read.
    """

    def __init__(
        self,
        span: Span,
        options: ReadOptions,
        on_bad: Callable[[Skip], None],
        by_name: Mapping[str, Sequence[Input]] | None = None,
    ) -> None:
        self.span, self._options, self._on_bad, self._by_name = span, options, on_bad, by_name or {}
        self.texts = self.faults = 0
        self._member_records = 0
        self._reading = Reading(span.input.source, options, span.input.choice.split, span.start, span.text_end)

    @property
    def records(self) -> int:
        """Lines or rows so far, blank and broken ones included."""
        return self._reading.records + self._member_records

    def __iter__(self) -> Iterator[str]:
        file = self.span.input
        if file.original:
            copies.require_equal(*(_version(_file_of(twin), self._options) for twin in (file, file.original)))
        elif file.format in ARCHIVES:
            for member in _members(_file_of(file), self._options, self._by_name):
                reading = Reading(member.source, self._options, member.choice.split)
                yield from self._texts(member.format, reading, is_whole=True)
                self._member_records += reading.records
        else:
            yield from self._texts(file.format, self._reading, is_whole=self.span.end - self.span.start == file.size)

    def bytes_done(self) -> int:
        file = self._reading.file
        if file is None or file.closed:
            return 0
        return min(file.tell(), self.span.end) - self.span.start

    def records_before(self) -> int:
        """Lines or rows of the file ahead of this span. It reads them, so it is for error messages."""
        if not self.span.start:
            return 0
        file = self.span.input
        earlier = Reading(file.source, self._options, end=self.span.start)
        collections.deque(earlier.lines() if file.format in ("jsonl", "text") else _records(file.format, earlier), 0)
        return earlier.records

    def _texts(self, format: str, reading: Reading, is_whole: bool) -> Iterator[str]:
        texts, faults, first_fault = 0, 0, None
        for record in _records(format, reading):
            if isinstance(record, str):
                texts += 1
                yield record
            else:
                faults += 1
                first_fault = first_fault or record
                self._on_bad(Skip(record, reading.source.path, format))
        if is_whole and first_fault:
            # What seems a file's only record may be an object around all of them, which have another key.
            may_hide_records = not texts and format in ("json", "jsonl") and not first_fault.is_lost
            if is_misread(texts, faults) or may_hide_records:
                raise misread_error(reading.source.path, texts, faults, first_fault.reason)
        self.texts += texts
        self.faults += faults


def mark_copies(inputs: list[Input], options: ReadOptions) -> list[Input]:
    """Gives each input that begins with the texts of a namesake its `original`. Its reader compares the rest."""
    originals = copies.find_originals([_version(_file_of(file), options) for file in inputs])
    marked = [
        file if original is None else dataclasses.replace(file, original=inputs[original], splittable=False)
        for file, original in zip(inputs, originals)
    ]
    if found := [(file.path, file.original.path) for file in marked if file.original]:
        copy, original_path = found[0]
        console.note(f"{len(found):,} file(s) are copies, such as {copy} of {original_path}. The texts are read once.")
    return marked


def _members(
    archive: _File, options: ReadOptions, by_name: Mapping[str, Sequence[Input]], depth: int = 1
) -> Iterator[_File]:
    """As if the archive were unpacked into a folder. Each can be read until the next is asked for."""
    if depth > DEEPEST_ARCHIVE:
        raise UserError(f"{archive.source.path} lies inside more than {DEEPEST_ARCHIVE} archives. Unpack them.")
    with open_members(archive.source, archive.format, options.scratch) as members:
        files = _chosen_members(archive, members, options)
        versions = [_version(file, options, depth) for file in files]
        copy_count = 0
        for file, version, original in zip(files, versions, copies.find_originals(versions)):
            twins = (_version(_file_of(twin), options) for twin in copies.unpacked_twins(version, by_name))
            if original is not None:
                copies.require_equal(version, versions[original])
                copy_count += 1
            elif file.format in ARCHIVES:
                yield from _members(file, options, by_name, depth + 1)
            elif copies.is_among(version, twins):
                copy_count += 1
            else:
                yield file
    if copy_count:
        console.note(f"{archive.source.path}: {copy_count:,} file(s) in it are copies. The texts are read once.")


def _chosen_members(archive: _File, members: Members, options: ReadOptions) -> list[_File]:
    path, choice = archive.source.path, archive.choice
    names = sorted(data_files(path, list(members), choice.format), key=natural_order)
    if not names:
        raise UserError(f"{path} has no file of documents. Move it out of the corpus.")
    splits = splits_of(names)
    if choice.may_lack_split and any(splits) and not has_split(splits, choice.split):
        console.note(f"{path}: passing over it, since it has no split {choice.split or TRAIN}.")
        return []
    is_read = in_split(path, splits, choice.split) if any(splits) else [True] * len(names)
    names, splits = list(itertools.compress(names, is_read)), list(itertools.compress(splits, is_read))
    formats = settle_formats([look_at(members[name], options) for name in names], choice.format)
    if not any(splits) and not set(formats) & set(HOLD_SPLITS) and not has_split(splits, choice.split):
        if choice.may_lack_split:
            return []
        raise UserError(f"{path} has no split {choice.split}. Leave --split out.")
    return [
        _File(members[name], format, choice._replace(split=ALL_SPLITS if split else choice.split))
        for name, format, split in zip(names, formats, splits)
    ]


def _version(file: _File, options: ReadOptions, depth: int = 0) -> copies.Version:
    def texts() -> Iterator[str]:
        for part in _members(file, options, {}, depth + 1) if file.format in ARCHIVES else [file]:
            records = _records(part.format, Reading(part.source, options, part.choice.split))
            yield from (record for record in records if isinstance(record, str))

    return copies.Version(file.source, file.format, texts)
