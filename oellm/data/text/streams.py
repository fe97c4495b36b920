"""Opens a file as plain bytes, whatever it is compressed with and whichever Unicode encoding it has.

The content tells, and not the name: browsers unpack a download and leave it named `.gz`.
"""

from __future__ import annotations

import bz2
import contextlib
import io
import json
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from oellm.data.ahead import ahead
from oellm.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BUFFER_BYTES = 1 << 20
_UNPACKED_BYTES = 4 << 20
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
_MAY_BE_PADDED = ("gzip", "xz")  # These allow zeros between members.
_STREAM_DAMAGE = (EOFError, OSError, UnicodeError, zlib.error, zstd.ZstdError, lzma.LZMAError)
_ARCHIVE_DAMAGE = (tarfile.TarError, zipfile.BadZipFile)


@dataclass(frozen=True)
class RawFile:
    """A file on disk, or a member of an archive."""

    path: PurePath  # For a member, the archive's path followed by its name.
    size: int
    open_member: Callable[[], Any] | None = None

    def open(self, buffer_bytes: int = BUFFER_BYTES) -> io.BufferedReader:
        buffer_bytes = min(buffer_bytes, self.size + io.DEFAULT_BUFFER_SIZE)
        if self.open_member:
            return io.BufferedReader(self.open_member(), buffer_bytes)
        return io.BufferedReader(io.FileIO(self.path), buffer_bytes)


def compression_of(head: bytes) -> str | None:
    for name, magic in _MAGIC.items():
        if re.match(magic, head):
            return name
    return None


def wide_encoding_of(head: bytes) -> str | None:
    """Return "utf-16" or "utf-32" for text that begins with such a byte-order mark."""
    encoding = json.detect_encoding(head)
    # Without a mark it guesses from zeros, as "utf-16-le" and so on. Binary files have zeros too.
    return encoding if encoding in ("utf-16", "utf-32") else None


def _unpacked(file: BinaryIO, compression: str, block_bytes: int = _UNPACKED_BYTES) -> Iterator[bytes]:
    """Yield the content of every member of a compressed file.

    `bz2.open` and `lzma.open` take a damaged later member for the end, and lose the rest without an error.
    `gzip.open` and `zstd.open` work in small blocks, and wait for the parser's GIL after each: 10 to 25% slower.
    """
    read_bytes = min(block_bytes, BUFFER_BYTES)
    packed = file.read(read_bytes)
    while packed:
        member = _DECOMPRESSORS[compression]()
        while not member.eof:
            block = member.decompress(packed, block_bytes)
            packed = getattr(member, "unconsumed_tail", b"")  # Only zlib hands back what it has not used yet.
            if block:
                yield block
            elif not member.eof and not packed:
                packed = file.read(read_bytes)
                if not packed:
                    raise EOFError("it ends in the middle of the compressed data")
        packed = member.unused_data or file.read(read_bytes)
        if compression in _MAY_BE_PADDED:
            while packed.startswith(b"\0"):
                packed = packed.lstrip(b"\0") or file.read(read_bytes)


class _Blocks(io.RawIOBase):
    """A file that reads from an iterator of blocks, none of which is empty."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count


def _as_utf8(stream: BinaryIO, encoding: str) -> Iterator[bytes]:
    text = io.TextIOWrapper(stream, encoding, newline="")
    while block := text.read(BUFFER_BYTES):
        yield block.encode()


@contextlib.contextmanager
def explaining_damage(source: RawFile, *more_errors: type[Exception]) -> Iterator[None]:
    """Turn the errors of decompressors and archives into a message that names the file."""
    errors: tuple[type[Exception], ...] = (*_STREAM_DAMAGE, *_ARCHIVE_DAMAGE, *more_errors)
    try:
        yield
    except errors as error:
        if getattr(error, "errno", None):  # The system failed, perhaps in the caller's own writing.
            raise
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"{source.path} is truncated or damaged: {reason}. Copy it again.") from None


def read_head(source: RawFile, count: int) -> tuple[bytes, bool]:
    """Return the first bytes of the content, and whether the file is compressed. It unpacks no more than that."""
    with explaining_damage(source), source.open(count) as file:
        if compression := compression_of(file.peek(16)):
            return io.BufferedReader(_Blocks(_unpacked(file, compression, count))).read(count), True
        return file.read(count), False


@contextlib.contextmanager
def open_unpacked(source: RawFile) -> Iterator[tuple[Any, BinaryIO]]:
    """Open the content. The file on disk comes with it, because its position shows the progress."""
    with explaining_damage(source), source.open() as file:
        if compression := compression_of(file.peek(16)):
            with contextlib.closing(ahead(_unpacked(file, compression))) as blocks:
                yield io.BufferedReader(_Blocks(blocks), BUFFER_BYTES), file
        else:
            yield file, file


@contextlib.contextmanager
def open_text(source: RawFile) -> Iterator[tuple[Any, BinaryIO]]:
    """Do as `open_unpacked`, and convert UTF-16 and UTF-32 to UTF-8."""
    with open_unpacked(source) as (text, file):
        if encoding := wide_encoding_of(text.peek(4)):
            text = io.BufferedReader(_Blocks(_as_utf8(text, encoding)), BUFFER_BYTES)
        yield text, file


@contextlib.contextmanager
def open_seekable(source: RawFile, scratch: Path | None) -> Iterator[BinaryIO]:
    """Open the content for random access. A copy on disk has no name, so a kill leaves nothing of it."""
    with open_unpacked(source) as (content, file):
        if content is file and not source.open_member:
            yield file
            return
        with tempfile.TemporaryFile(dir=scratch) as copy:
            shutil.copyfileobj(content, copy, BUFFER_BYTES)
            copy.seek(0)
            yield copy
