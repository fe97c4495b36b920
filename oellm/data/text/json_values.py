"""The texts of JSON that is not laid out in lines: an array, indented objects, or an object around the records.

It is streamed, so only one record is in memory at a time.
"""

from __future__ import annotations

import codecs
import contextlib
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import ijson

from oellm.data.store.splits import in_split, splits_of_names
from oellm.data.text.records import MISSING, Fault, Reading, is_spelling_of, value_at
from oellm.data.text.streams import BUFFER_BYTES
from oellm.errors import UserError

_Event = tuple[str, Any]
_Place = tuple[str, ...]  # The keys that lead from the top to a value.

_DEPTH_CHANGE = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_DEEPEST_VALUE, _DEEPEST_WRAPPER = 1000, 4
_NO_CHARACTER = "\U0010fffe\uffff\U0010fffe"  # Stands in for what is not one, until its record is known.
_ODDITY = re.compile(rb"NaN|-?Infinity|\\u[dD](?:[89abAB]..\\u[dD][c-fC-F]..|(?P<half>[89a-fA-F]..))")


class _StrictJson:
    """Python writes NaN, Infinity and halves of surrogate pairs. ijson fails on the whole file, or reads a "?"."""

    def __init__(self, text: BinaryIO, limit: int) -> None:
        self._text, self._limit = text, limit
        self._rest, self._quotes = b"", 0
        self.bytes_of_record = 0

    def read(self, size: int) -> bytes:
        block = b""
        while size and not block:
            if self.bytes_of_record > self._limit:
                raise OverflowError
            more = self._text.read(size)
            self.bytes_of_record += len(more)
            if not more:
                block, self._rest = self._rest, b""
                break
            cut = max(map(more.rfind, b' ,\n"')) + 1  # No word, escape or character goes on past these.
            block, self._rest = (self._rest + more[:cut], more[cut:]) if cut else (b"", self._rest + more)
        try:
            block.decode()
        except UnicodeDecodeError:
            block = re.sub("[\udc80-\udcff]+", _NO_CHARACTER, block.decode(errors="surrogateescape")).encode()
        return self._without_oddities(block)

    def _without_oddities(self, block: bytes) -> bytes:
        masked = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")  # Each quote left begins or ends a string.
        pieces, done = [], 0
        may_have_one = any(sign in masked for sign in (b"NaN", b"Infinity", b"\\ud", b"\\uD"))  # Much the faster test.
        for match in _ODDITY.finditer(masked if may_have_one else b""):
            self._quotes += masked.count(b'"', done, match.start())
            is_in_string = self._quotes % 2
            kept = _NO_CHARACTER.encode() if match["half"] else match[0]
            pieces += [block[done : match.start()], kept if is_in_string else b"null"]
            done = match.end()
        self._quotes += masked.count(b'"', done)
        return b"".join([*pieces, block[done:]])


class _Parser:
    """Each method that is given the first event of a value goes on to the end of that value."""

    def __init__(self, text: Any, limit: int) -> None:
        if text.peek(3).startswith(codecs.BOM_UTF8):
            text.read(3)
        self._input = _StrictJson(text, limit)
        self._events = ijson.basic_parse(self._input, BUFFER_BYTES, multiple_values=True)

    def children(self) -> Iterator[tuple[str, _Event]]:
        """The name and first event of each value in the open object or array, or in the file."""
        for event in self._events:
            self._input.bytes_of_record = 0
            if event[0] in ("end_map", "end_array"):
                return
            yield (event[1], next(self._events)) if event[0] == "map_key" else ("", event)

    def value(self, first: _Event) -> Any:
        builder = ijson.ObjectBuilder()
        for event in self._through(first):
            builder.event(*event)
        return builder.value

    def skip(self, first: _Event) -> None:
        for _ in self._through(first):
            self._input.bytes_of_record = 0

    def _through(self, event: _Event) -> Iterator[_Event]:
        depth = 0
        while True:
            yield event
            depth += _DEPTH_CHANGE.get(event[0], 0)
            if not depth:
                return
            if depth > _DEEPEST_VALUE:
                raise ijson.JSONError("it is nested too deeply")
            event = next(self._events)


@contextlib.contextmanager
def _parsing(reading: Reading) -> Iterator[_Parser]:
    # An escaped character takes up to three times its bytes. Past that, the record is not read to its end.
    limit = 3 * reading.options.max_record_bytes + 4 * BUFFER_BYTES
    with reading.open_text() as text:
        try:
            yield _Parser(text, limit)
        except OverflowError:
            raise UserError(f"{reading.source.path}: {reading.too_large().reason}.") from None
        except ijson.JSONError as error:
            said = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            reason, *near = (line.strip(" .") for line in said.splitlines())
            place = f", near `{near[0]}`" if near and near[0] else ""
            raise UserError(
                f"{reading.source.path} is truncated or not valid JSON: {reason}{place}. Correct it, or copy it again."
            ) from None


def texts(reading: Reading) -> Iterator[str | Fault]:
    places = _places_of_records(reading)
    with _parsing(reading) as parser:
        for _, first in parser.children():
            if places or first[0] == "start_array":
                records = _records_at(parser, first, places if first[0] == "start_map" else [()])
            else:
                records = iter([parser.value(first)])
            for record in records:
                reading.records += 1
                text = reading.text_of(record) if isinstance(record, dict) else reading.checked(record)
                if isinstance(text, str) and _NO_CHARACTER in text:
                    text = reading.fault("this is not UTF-8 text, or has half of a surrogate pair. Convert the file")
                yield text


def _records_at(parser: _Parser, first: _Event, places: list[_Place], place: _Place = ()) -> Iterator[Any]:
    if first[0] in _DEPTH_CHANGE and place in places:
        for _, inner in parser.children():
            yield parser.value(inner)
    elif first[0] == "start_map":
        for name, inner in parser.children():
            if len(place) < _DEEPEST_WRAPPER:
                yield from _records_at(parser, inner, places, (*place, name))
            else:
                parser.skip(inner)
    else:
        parser.skip(first)


def _places_of_records(reading: Reading) -> list[_Place]:
    """Where an object around the records keeps those of the chosen split. Empty if there is no such object."""
    places: dict[_Place, None] = {}
    with _parsing(reading) as parser:
        for _, first in parser.children():
            found = _survey(parser, reading.options.text_key, ()) if first[0] == "start_map" else None
            if not found:
                places.clear()
                break
            places.update(dict.fromkeys(found))
    splits = splits_of_names(list(places)) or [None]
    return [place for place, is_read in zip(places, in_split(reading.source.path, splits, reading.split)) if is_read]


def _survey(parser: _Parser, key: str, place: _Place) -> list[_Place] | None:
    """The arrays of records in the open object, or None if the object is a record itself."""
    places: list[_Place] = []
    is_record, inner_records = False, 0
    for name, first in parser.children():
        is_key = is_spelling_of(name, key)
        if is_key and first[0] in _DEPTH_CHANGE:
            # A column, as a list or as pandas writes it: {"text": {"0": "...", "1": "..."}}.
            is_column = True
            for row_name, row in parser.children():
                is_column = is_column and (row_name == "" or row_name.isdigit())
                parser.skip(row)
            places += [(*place, name)] if is_column else []
        elif is_key or is_spelling_of(name, key.partition(".")[0]):
            is_record = value_at({name: parser.value(first)}, key) is not MISSING or is_record
        elif first[0] == "start_array":
            places += [(*place, name)] if _holds_records(parser, key) else []
        elif first[0] == "start_map" and len(place) + 1 < _DEEPEST_WRAPPER:
            inner = _survey(parser, key, (*place, name))
            inner_records += inner is None
            places += inner or []
        else:
            parser.skip(first)
    if is_record:
        return None
    return [place] if inner_records > max(1, len(places)) else places  # The first has its records by their ids.


def _holds_records(parser: _Parser, key: str) -> bool:
    found = False
    for _, first in parser.children():
        if found or first[0] != "start_map":
            parser.skip(first)
        else:
            found = value_at(parser.value(first), key) is not MISSING
    return found


def wraps_records(reading: Reading) -> bool:
    """Whether the file's first value is an object around the records."""
    with contextlib.suppress(UserError), _parsing(reading) as parser:
        for _, first in parser.children():
            return first[0] == "start_map" and bool(_survey(parser, reading.options.text_key, ()))
    return False
