"""The time that is left. Every process that `gpu-check` starts ends when it runs out."""

from __future__ import annotations

import contextlib
import math
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool


class NotRun(Exception):
    """A check or a measurement was left out. The message says why."""


class Budget:
    """Without `seconds` it never runs out."""

    def __init__(self, seconds: float | None = None) -> None:
        self._end = math.inf
        if seconds is not None:
            self._end = time.monotonic() + seconds

    @contextlib.contextmanager
    def spending(self) -> Iterator[float | None]:
        """Give the time limit for a process, and raise NotRun if there is no time or the process met that limit."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise NotRun("no time was left (--minutes)")
        try:
            yield left if math.isfinite(left) else None
        except (subprocess.TimeoutExpired, BrokenProcessPool):
            if time.monotonic() < self._end:
                raise
            raise NotRun(f"it was stopped unfinished after {left:.0f} s, when the time ran out (--minutes)") from None
