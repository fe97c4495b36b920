"""Reading TOML and other text as editors save it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import tomli

from oellm.errors import UserError

MAX_BYTES = 16 << 20
_HOW_TO_WRITE = 'A key stands once, as in name = "text in straight quotes", count = 10_000, share = 0.5 or on = true.'


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}. {_HOW_TO_WRITE}") from None


def read_text(path: Path) -> str:
    """A small file in UTF-8, 16 or 32, with Unix line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MB, so it is hardly a settings file.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    text = re.sub("\r\n?", "\n", text)
    # Files that were joined have byte-order marks in the middle.
    return re.sub("^\ufeff+", "", text, flags=re.MULTILINE)
