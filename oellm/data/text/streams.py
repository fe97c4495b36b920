"""A text file as UTF-8 bytes, whatever it is packed in. Its content tells, not its name."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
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
_WIDE_ENCODINGS = {  # The mark of little-endian UTF-32 begins with that of UTF-16.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def wide_encoding_of(head: bytes) -> str | None:
    return next((name for mark, name in _WIDE_ENCODINGS.items() if head.startswith(mark)), None)


def _unpacked(file: BinaryIO, compression: str) -> Iterator[bytes]:
    """Every member of the archive. `bz2.open` and `lzma.open` take a damaged later one for the end."""
    packed = file.read(BUFFER_BYTES)
    while packed:
        member = _DECOMPRESSORS[compression]()
        while not member.eof:
            block = member.decompress(packed, _UNPACKED_BYTES)
            packed = getattr(member, "unconsumed_tail", b"")  # The others keep what is left themselves.
            if block:
                yield block
            elif not member.eof and not (packed := packed or file.read(BUFFER_BYTES)):
                raise EOFError("it ends in the middle of the compressed data")
        packed = member.unused_data or file.read(BUFFER_BYTES)
        if compression in ("gzip", "xz"):  # These allow zeros between members.
            while packed and not (packed := packed.lstrip(b"\0")):
                packed = file.read(BUFFER_BYTES)


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _as_utf8(stream: BinaryIO, encoding: str) -> Iterator[bytes]:
    return map(str.encode, codecs.iterdecode(iter(lambda: stream.read(BUFFER_BYTES), b""), encoding))


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The text, and the file under it, whose position shows progress."""
    with path.open("rb", buffering=BUFFER_BYTES) as file, contextlib.ExitStack() as stack:
        text: Any = file
        try:
            if compression := compression_of(text.peek(16)):
                blocks = stack.enter_context(contextlib.closing(ahead(_unpacked(file, compression))))
                text = io.BufferedReader(_Blocks(blocks), BUFFER_BYTES)
            if encoding := wide_encoding_of(text.peek(4)):
                text = io.BufferedReader(_Blocks(_as_utf8(text, encoding)), BUFFER_BYTES)
            yield text, file
        except (EOFError, OSError, UnicodeError, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # The system failed, perhaps in the caller's own writing.
                raise
            raise UserError(f"{path} is truncated or damaged: {error}. Copy it again.") from None
