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
    # A comparison of two results also has the difference that it measured, and the largest that it allows.
    error: float | None = None
    limit: float | None = None

    @property
    def has_failed(self) -> bool:
        return self.verdict == FAILED
