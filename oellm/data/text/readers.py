"""The texts in a span of a JSONL, plain-text, Parquet or Arrow file, streamed."""

from __future__ import annotations

import codecs
import json
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import orjson

from oellm.data.text.inputs import Span
from oellm.data.text.options import ReadOptions
from oellm.data.text.streams import BUFFER_BYTES, open_text
from oellm.errors import UserError

_ARROW_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"
_TABLE_ROWS = 256
_NOT_UTF8 = "this is not UTF-8 text. Convert the file, as with iconv"


class SpanReader:
    """Iterates over texts. For a broken record it calls `on_bad(number in the span, reason)` instead."""

    def __init__(self, span: Span, options: ReadOptions, on_bad: Callable[[int, str], None]) -> None:
        self.span, self._options, self._on_bad = span, options, on_bad
        self.records = 0  # Lines or rows so far, blank and broken ones included.
        self._file: BinaryIO | None = None
        self._too_large = (
            f"the record is larger than the limit of {options.max_record_bytes / 2**20:g} MB (--max-record-mb)"
        )

    def __iter__(self) -> Iterator[str]:
        if self.span.input.format == "jsonl":
            return self._json_texts()
        if self.span.input.format == "text":
            return self._plain_texts()
        return self._table_texts()

    def bytes_done(self) -> int:
        if self._file is None or self._file.closed:
            return 0
        return min(self._file.tell(), self.span.end) - self.span.start

    def records_before(self) -> int:
        """Lines or rows of the file ahead of this span. It reads them, so it is for error messages."""
        if not self.span.start:
            return 0
        earlier = SpanReader(Span(self.span.input, 0, self.span.start), self._options, lambda *_: None)
        for _ in earlier._lines() if self.span.input.format in ("jsonl", "text") else earlier:
            pass
        return earlier.records

    def _lines(self) -> Iterator[bytes]:
        span, limit = self.span, self._options.max_record_bytes
        with open_text(span.input.path) as (text, self._file):
            left = span.end - span.start if span.input.splittable else float("inf")
            if span.start:  # The line under way belongs to the span before.
                text.seek(span.start - 1)
                left -= _skip_line(text, left) - 1
            while left > 0 and (line := text.readline(limit + 1)):
                left -= len(line)
                self.records += 1
                if len(line) <= limit or line.endswith(b"\n"):
                    yield line
                else:
                    self._on_bad(self.records, self._too_large)
                    left -= _skip_line(text, left)

    def _json_texts(self) -> Iterator[str]:
        key = self._options.text_key
        for line in self._lines():
            try:
                text = orjson.loads(line)[key]
            except (ValueError, KeyError, TypeError):
                text = None
            if type(text) is str:
                yield text
            elif line := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    text = _text_of_unusual_line(line, key)
                except ValueError as error:
                    self._on_bad(self.records, str(error))
                else:
                    yield text

    def _plain_lines(self) -> Iterator[tuple[str, int]]:
        """Each with its size. A lone carriage return ends a line too."""
        for raw in self._lines():
            for part in raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").split(b"\r"):
                try:
                    line = part.decode()
                except UnicodeDecodeError:
                    line = "\0"
                if "\0" in line:  # Valid, but the sign of UTF-16 without its mark, or of a binary file.
                    self._on_bad(self.records, _NOT_UTF8)
                else:
                    yield line, len(part) + 1

    def _plain_texts(self) -> Iterator[str]:
        """Line ends become `\\n`, and a document has none at either end."""
        unit, limit = self._options.text_unit, self._options.max_record_bytes
        lines: list[str] = []
        size = 0
        for line, line_bytes in self._plain_lines():
            is_blank = not line.strip()
            if (lines or not is_blank) and (unit == "file" or not is_blank):
                size += line_bytes
                if size <= limit:
                    lines.append(line)
                elif size - line_bytes <= limit:
                    self._on_bad(self.records, f"{self._too_large}; --text-unit splits a file up")
            if size and (unit == "line" or (unit == "paragraph" and is_blank)):
                if size <= limit:
                    yield "\n".join(lines)
                lines, size = [], 0
        if 0 < size <= limit:
            yield "\n".join(lines).rstrip("\n")

    def _table_texts(self) -> Iterator[str]:
        import pyarrow

        path, limit = self.span.input.path, self._options.max_record_bytes
        try:
            for column in self._parquet_columns() if self.span.input.format == "parquet" else self._arrow_columns():
                for first in range(0, len(column), _TABLE_ROWS):
                    for text in column.slice(first, _TABLE_ROWS).to_pylist():
                        self.records += 1
                        if not isinstance(text, str):
                            self._on_bad(self.records, _not_a_string(self._options.text_key, text))
                        elif len(text) > limit // 4 and len(text.encode()) > limit:
                            self._on_bad(self.records, self._too_large)
                        else:
                            yield text
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None):  # The system failed, perhaps in `on_bad`.
                raise
            reason = " ".join(str(error).split()).rstrip(".")
            raise UserError(f"{path} is truncated or damaged: {reason}. Copy it again.") from None

    def _own_groups(self, count: int) -> list[int]:
        """Groups of rows are taken as evenly spaced over the file's bytes."""
        span = self.span
        return [group for group in range(count) if span.start <= group * span.input.size // count < span.end]

    def _text_column(self, names: list[str]) -> str:
        if self._options.text_key not in names:
            raise UserError(f"{self.span.input.path}: {_no_such_key(self._options.text_key, names)}.")
        return self._options.text_key

    def _parquet_columns(self) -> Iterator[Any]:
        from pyarrow import parquet

        with parquet.ParquetFile(
            self.span.input.path, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            column = self._text_column(file.schema_arrow.names)
            for group in self._own_groups(file.num_row_groups):
                for batch in file.iter_batches(_TABLE_ROWS, [group], [column], use_threads=False):
                    yield batch.column(0)

    def _arrow_columns(self) -> Iterator[Any]:
        import pyarrow

        source = self.span.input
        with pyarrow.OSFile(str(source.path)) as file:
            if source.splittable:
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, self._own_groups(reader.num_record_batches))
            else:
                # Arrow itself takes a stream that was cut between two batches for a whole one.
                if file.read_at(8, max(source.size - 8, 0)) != _ARROW_STREAM_END:
                    raise OSError("the end-of-stream mark is missing")
                file.seek(0)
                batches = reader = pyarrow.ipc.open_stream(file)
            column = self._text_column(reader.schema.names)
            for batch in batches:
                yield batch.column(column)


def _skip_line(text: BinaryIO, left: float) -> int:
    """Gives up beyond the `left` bytes of the span: otherwise every span of an endless line reads all of it."""
    skipped = 0
    while skipped <= left and (piece := text.readline(BUFFER_BYTES)):
        skipped += len(piece)
        if piece.endswith(b"\n"):
            break
    return skipped


def _no_such_key(key: str, found: list[str]) -> str:
    return f'there is no key "{key}". Give --text-key; the keys found are: {", ".join(found) or "none"}'


def _not_a_string(key: str, value: Any) -> str:
    return f'"{key}" is {"null" if value is None else f"of type {type(value).__name__}"}, not a string'


def _text_of_unusual_line(line: bytes, key: str) -> str:
    """The slow path: Python's parser takes NaN and lone surrogates in other fields, and explains faults."""
    try:
        record = json.loads(line.decode())
    except UnicodeDecodeError:
        raise ValueError(_NOT_UTF8) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        hint = ". JSONL has one whole object on each line" if line[-1:] in b"[{," or b"\r" in line else ""
        raise ValueError(f"this is not valid JSON ({error.msg}: column {error.colno}){hint}") from None
    if not isinstance(record, dict):
        raise ValueError("this is not a JSON object. JSONL has one whole object on each line")
    if key not in record:
        raise ValueError(_no_such_key(key, list(record)))
    if not isinstance(record[key], str):
        raise ValueError(_not_a_string(key, record[key]))
    try:
        record[key].encode()
    except UnicodeEncodeError:
        raise ValueError("the text has half of a surrogate pair, which is no character") from None
    return record[key]
