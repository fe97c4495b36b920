"""What `doctor` and `gpu-check` report of each check."""

from __future__ import annotations

from dataclasses import dataclass

OK = "ok"
NOTE = "note"
FAILED = "FAILED"
NOT_RUN = "not run"


@dataclass(frozen=True)
class Finding:
    """The verdict of one check, and a sentence that gives the remedy if it failed."""

    check: str
    verdict: str
    detail: str

    @property
    def has_failed(self) -> bool:
        return self.verdict == FAILED
