"""The choices in reading text. They need no reader's library, so a login node can check a command."""

from __future__ import annotations

from dataclasses import dataclass

FORMATS = ("jsonl", "text", "parquet", "arrow")
TEXT_UNITS = ("file", "paragraph", "line")
SKIPPED = "skipped.jsonl"


@dataclass(frozen=True)
class ReadOptions:
    text_key: str = "text"
    text_unit: str = "file"
    max_record_bytes: int = 64 << 20
