"""A check's verdict and one sentence, with the remedy where it fails."""

from __future__ import annotations

from dataclasses import dataclass

OK, NOTE, FAILED = "ok", "note", "FAILED"


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: str
    detail: str
