"""A text file as UTF-8 bytes, whatever it is packed in. Its content tells, not its name."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from oellm.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BUFFER_BYTES = 1 << 20
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
}


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def _unpack(file: BinaryIO, compression: str) -> Any:
    if compression == "zstd":
        return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})
    return {"gzip": gzip, "bzip2": bz2, "xz": lzma}[compression].open(file)


class _Utf16AsUtf8(io.RawIOBase):
    def __init__(self, stream: BinaryIO) -> None:
        self._text = io.TextIOWrapper(stream, encoding="utf-16", newline="")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        encoded = self._text.read(len(buffer) // 4).encode()
        buffer[: len(encoded)] = encoded
        return len(encoded)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The text, and the file under it, whose position shows progress."""
    with path.open("rb", buffering=BUFFER_BYTES) as file:
        text: Any = file
        compression = compression_of(text.peek(16))
        try:
            if compression:
                text = io.BufferedReader(_unpack(file, compression), BUFFER_BYTES)
            if text.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                text = io.BufferedReader(_Utf16AsUtf8(text), BUFFER_BYTES)
            yield text, file
        except (EOFError, OSError, UnicodeError, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
            raise UserError(f"{path} is truncated or damaged: {error}. Copy it again.") from None
