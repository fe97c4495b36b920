"""Reads the texts of a plain-text file. Line ends become `\\n`, and a document has none at either end."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator

from oellm.data.text.records import NOT_UTF8, BadRecord, Scan

_LONG_FILE_REMEDY = "Raise it, or split the file up with --text-unit"
_QUOTES = "\"'`"
_SENTENCE_SO_FAR = re.compile(r"[\w,:] $|\($")
_SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;:)](\s|$)")
_END_OF_DOCUMENT = None


def texts(scan: Scan) -> Iterator[str | BadRecord]:
    """Yield each document. One with a broken line is left out whole."""
    unit = scan.options.text_unit
    limit = scan.options.max_record_bytes
    lines: list[str] = []
    size = 0
    is_broken = False
    for line in _lines_and_ends(scan):
        ends_document = line is _END_OF_DOCUMENT or unit == "line"
        fault = None
        if isinstance(line, str):
            is_blank = not line.strip()
            if is_blank and unit == "paragraph":
                ends_document = True
            is_kept = not is_blank or (lines and unit == "file")
            if is_kept and not is_broken:
                size += 1 + (len(line) if line.isascii() else len(line.encode()))
                lines.append(line)
                if size > limit + 1:
                    fault = scan.too_large(_LONG_FILE_REMEDY)
        elif isinstance(line, BadRecord) and not is_broken:
            fault = line

        if fault:
            yield fault
            lines = []
            is_broken = True
        if ends_document:
            if lines:
                yield "\n".join(lines).rstrip("\n")
            lines = []
            size = 0
            is_broken = False


def _lines_and_ends(scan: Scan) -> Iterator[str | BadRecord | None]:
    """Yield each line, and `_END_OF_DOCUMENT` for each end mark. A lone carriage return ends a line too."""
    marks = re.compile("|".join(map(re.escape, scan.options.end_marks)))
    for raw in scan.lines():
        if raw is None:
            yield scan.too_large()
            continue
        for part in raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").split(b"\r"):
            try:
                line = part.decode()
            except UnicodeDecodeError:
                # A zero stands for the bad bytes, so that only the document around them is lost.
                line = re.sub("[\udc80-\udcff]", "\0", part.decode(errors="surrogateescape"))
            pieces: Iterable[str | None] = (line,)
            if marks.search(line):
                pieces = _cut(line, marks, scan.options.start_mark)
            for piece in pieces:
                # A zero is valid UTF-8, but the sign of UTF-16 without its mark, or of a binary file.
                if piece and "\0" in piece:
                    yield scan.fault(NOT_UTF8)
                else:
                    yield piece
    yield _END_OF_DOCUMENT


def _cut(line: str, marks: re.Pattern[str], start_mark: str | None) -> Iterator[str | None]:
    """Yield the pieces of a line between the marks that separate documents, without the spaces around those."""
    found = list(marks.finditer(line))
    # Many marks, or one at the end, show a line of joined documents and not a sentence that mentions a mark.
    is_joined = len(found) > 2 or not line[found[-1].end() :].strip()
    start = 0
    for mark in found:
        before = line[start : mark.start()]
        after = line[mark.end() : mark.end() + 2]
        if _is_part_of_the_text(before, mark[0], after, is_joined):
            continue
        piece = before.strip() if start else before.rstrip()
        if start_mark and piece.startswith(start_mark):
            piece = piece.removeprefix(start_mark).lstrip()
        if piece:
            yield piece
        yield _END_OF_DOCUMENT
        start = mark.end()
    rest = line[start:].lstrip() if start else line
    if rest:
        yield rest


def _is_part_of_the_text(before: str, mark: str, after: str, is_joined: bool) -> bool:
    """Tell whether a mark separates nothing: a text may speak of it, and `</s>` is also an HTML tag."""
    if before and after and before[-1] == after[0] and after[0] in _QUOTES:
        return True
    if mark == "</s>":
        first_character = len(before) - len(before.lstrip())  # A <s> that stands there is a BOS, and no tag.
        closes_a_tag = before.rfind("<s>") > max(before.rfind("</s>"), first_character)
        if closes_a_tag:
            return True
    return not is_joined and bool(_SENTENCE_SO_FAR.search(before[-2:]) and _SENTENCE_GOES_ON.match(after))


def has_end_marks(scan: Scan) -> bool:
    # The last end is that of the file.
    return sum(line is _END_OF_DOCUMENT for line in _lines_and_ends(scan)) > 1
