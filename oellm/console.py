"""Words for a person. They go to standard error, which leaves standard output to results."""

from __future__ import annotations

import sys
import threading
import time
from typing import Literal

QUIET_SECONDS = 1.0
LOG_LINE_SECONDS = 10.0


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"warning: {message}")


class Progress:
    """Bytes or tokens done: a bar on a terminal, a plain line now and then in a log, nothing for short work."""

    def __init__(self, label: str, total: int, unit: Literal["B", " tokens"] = "B") -> None:
        self._label, self._total, self._done = label, max(total, 1), 0
        self._size = f"{total / 1e6:,.0f} MB" if unit == "B" else f"{total:,}{unit}"
        self._last_line = time.monotonic()
        self._lock = threading.Lock()
        self._bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(desc=label, total=self._total, unit=unit, unit_scale=True, delay=QUIET_SECONDS)

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount
            if self._bar is not None:
                self._bar.update(amount)
            elif time.monotonic() - self._last_line > LOG_LINE_SECONDS:
                self._last_line = time.monotonic()
                note(f"{self._label}: {self._done / self._total:.0%} of {self._size}")

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
