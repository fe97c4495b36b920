"""Tokenize the spans of one chunk, and leave a receipt. This is the unit of work and of recovery."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from oellm.data.ahead import ahead
from oellm.data.store.indexed import IndexedWriter, bin_path, idx_path, token_type
from oellm.data.store.manifest import VALIDATION, WORK_FOLDER
from oellm.data.text import plain
from oellm.data.text.codec import Encoder
from oellm.data.text.inputs import Input, Span
from oellm.data.text.options import ReadOptions
from oellm.data.text.readers import Skip, SpanReader, record_word
from oellm.data.text.records import Reading
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.errors import UserError
from oellm.files import READ_BYTES, read_record, sha256_file, write_record

BATCH_CHARACTERS = 2 << 20
BATCH_DOCUMENTS = 16384
# Under the rules of version 1, which left no number, plain text was not cut at end marks, and lost its broken lines.
READING_RULES = 2


@dataclass(frozen=True)
class Settings:
    output: Path
    tokenizer: Tokenizer
    eos_id: int
    bos_id: int | None = None
    reading: ReadOptions = ReadOptions()  # noqa: RUF009  It is frozen.
    validation_fraction: float = 0.0
    chunk_bytes: int = 256 << 20
    skip_bad: bool = False
    unpacked: dict[str, list[Input]] = field(default_factory=dict)  # See `copies.by_bare_name`.

    @property
    def work(self) -> Path:
        return self.output / WORK_FOLDER

    @property
    def dtype(self) -> str:
        return token_type(self.tokenizer.vocab_size)

    @property
    def folders(self) -> dict[str, Path]:
        held_out = {VALIDATION: self.output / VALIDATION} if self.validation_fraction else {}
        return {"train": self.output, **held_out}


def is_held_out(text: str, fraction: float) -> bool:
    """Decided by the text alone, so that copies of a document fall on the same side."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big") < fraction * 2**64


def has_end_marks(span: Span, options: ReadOptions) -> bool:
    if span.input.format != "text":
        return False
    return plain.has_end_marks(Reading(span.input.source, options, None, span.start, span.text_end))


def _stamp(spans: list[Span]) -> list[list[Any]]:
    stamp = [[str(s.input.path), s.input.size, s.input.modified_ns, s.start, s.end] for s in spans]
    originals = (span.input.original for span in spans)
    return stamp + [[str(file.path), file.size, file.modified_ns] for file in originals if file]


def read_receipt(settings: Settings, name: str, spans: list[Span]) -> dict[str, Any] | None:
    """The receipt of a finished chunk, unless its inputs have changed since or its files are gone."""
    try:
        receipt = read_record(settings.work / f"{name}.json")
    except FileNotFoundError:
        return None
    prefixes = [settings.folders[part] / name for part in receipt["parts"]]
    is_whole = all(bin_path(prefix).exists() and idx_path(prefix).exists() for prefix in prefixes)
    is_current = receipt["stamp"] == _stamp(spans) and (settings.skip_bad or not receipt["skipped"])
    if is_current and "reading_rules" not in receipt:
        is_current = not receipt["skipped"] and not any(has_end_marks(span, settings.reading) for span in spans)
    return receipt if is_whole and is_current else None


@contextlib.contextmanager
def _checksums() -> Iterator[Callable[[Span], Callable[[], str]]]:
    """Large spans are hashed beside their parsing. A failure does not wait for that to end."""
    has_ended = threading.Event()

    def go_on(_: bytes) -> None:
        if has_ended.is_set():
            raise CancelledError

    def begin(span: Span) -> Callable[[], str]:
        checksum = functools.partial(sha256_file, span.input.path, span.start, span.end, go_on)
        return thread.submit(checksum).result if span.end - span.start > READ_BYTES else checksum

    with ThreadPoolExecutor(1) as thread:
        try:
            yield begin
        finally:
            has_ended.set()


class ChunkMaker:
    def __init__(self, settings: Settings, on_progress: Callable[[int], None]) -> None:
        self._settings, self._on_progress = settings, on_progress
        self._encoder = Encoder(settings.tokenizer, (settings.eos_id, settings.bos_id))
        self._skipped = self._empty = 0
        self._counts: list[tuple[int, int]] = []  # Of each span: its texts, and its broken records.

    def make(self, name: str, spans: list[Span]) -> None:
        settings = self._settings
        self._skipped = self._empty = 0
        self._counts = []
        (settings.work / f"{name}.json").unlink(missing_ok=True)
        drafts = {part: settings.work / f"{name}.{part}" for part in settings.folders}
        with contextlib.ExitStack() as stack:
            writers = {
                part: stack.enter_context(contextlib.closing(IndexedWriter(draft, settings.dtype)))
                for part, draft in drafts.items()
            }
            skipped = stack.enter_context((settings.work / f"{name}.skipped").open("w"))
            done: list[dict[str, Any]] = []
            # Parsing, encoding and writing overlap: the tokenizer and the checksums release the GIL.
            texts = stack.enter_context(contextlib.closing(self._batches(spans, skipped, done)))
            parsed = stack.enter_context(contextlib.closing(ahead(texts)))
            for by_part in stack.enter_context(contextlib.closing(ahead(map(self._encode, parsed)))):
                for part, documents in by_part.items():
                    self._write(documents, writers[part])
            parts = {part: writer.finish() for part, writer in writers.items() if writer.documents}
        for part in parts:  # Megatron cannot map an empty file, so an empty chunk is not published.
            settings.folders[part].mkdir(exist_ok=True)
            for path_of in (bin_path, idx_path):
                path_of(drafts[part]).replace(path_of(settings.folders[part] / name))
        receipt = {"stamp": _stamp(spans), "reading_rules": READING_RULES, "spans": done, "parts": parts}
        receipt["counts"] = self._counts
        write_record(settings.work / f"{name}.json", {**receipt, "skipped": self._skipped, "empty": self._empty})

    def _batches(
        self, spans: list[Span], skipped: TextIO, done: list[dict[str, Any]]
    ) -> Generator[list[str], None, None]:
        texts: list[str] = []
        characters = 0
        with _checksums() as checksum_of:
            for number, span in enumerate(spans):
                reader, reported, checksum = self._reader(span, number, skipped), 0, checksum_of(span)
                for text in reader:
                    texts.append(text)
                    characters += len(text)
                    if characters >= BATCH_CHARACTERS or len(texts) >= BATCH_DOCUMENTS:
                        progress = max(reader.bytes_done(), reported)
                        self._on_progress(progress - reported)
                        yield texts
                        texts, characters, reported = [], 0, progress
                done.append({"start": span.start, "end": span.end, "records": reader.records, "sha256": checksum()})
                self._counts.append((reader.texts, reader.faults))
                status = span.input.path.stat()
                if (status.st_size, status.st_mtime_ns) != (span.input.size, span.input.modified_ns):
                    raise UserError(f"{span.input.path} changed while it was read. Run the command again.")
                self._on_progress(span.end - span.start - reported)
        if texts:
            yield texts

    def _reader(self, span: Span, span_number: int, skipped: TextIO) -> SpanReader:
        def on_bad(skip: Skip) -> None:
            number, reason, is_lost = skip.fault
            word = record_word(skip.format)
            if not self._settings.skip_bad:
                advice = " (--skip-bad leaves such records out and lists them.)" if is_lost else ""
                raise UserError(f"{skip.path}, {word} {reader.records_before() + number}: {reason}.{advice}")
            self._skipped += 1
            member = [] if skip.path == span.input.path else [str(skip.path.relative_to(span.input.path)), word]
            skipped.write(json.dumps([span_number, number, reason, *member]) + "\n")

        reader = SpanReader(span, self._settings.reading, on_bad, self._settings.unpacked)
        return reader

    def _encode(self, texts: list[str]) -> dict[str, Iterator[np.ndarray]]:
        fraction, by_part = self._settings.validation_fraction, {"train": texts}
        if fraction:
            by_part = {"train": [], VALIDATION: []}
            for text in texts:
                by_part[VALIDATION if is_held_out(text, fraction) else "train"].append(text)
        return {part: self._encoder.encode(part_texts) for part, part_texts in by_part.items()}

    def _write(self, encoded: Iterator[np.ndarray], writer: IndexedWriter) -> None:
        everything = list(encoded)
        # A document without tokens would be a lone EOS, straight after the EOS of the one before.
        documents = [ids for ids in everything if len(ids)]
        self._empty += len(everything) - len(documents)
        if documents:
            writer.add(*self._frame(documents))

    def _frame(self, documents: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The documents back to back, each between its BOS (if any) and its EOS, and their lengths."""
        settings = self._settings
        opening = [] if settings.bos_id is None else [settings.bos_id]
        pieces = [np.array([settings.eos_id, *opening])] * (2 * len(documents) + 1)
        pieces[1::2] = documents
        pieces[0], pieces[-1] = np.array(opening, np.int64), np.array([settings.eos_id])
        lengths = np.fromiter(map(len, documents), np.int64, len(documents)) + 1 + len(opening)
        return np.concatenate(pieces, dtype=settings.dtype, casting="unsafe"), lengths
