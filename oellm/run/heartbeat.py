"""How the launcher knows that its ranks' steps go on."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

HEARTBEAT_VARIABLE = "OELLM_HEARTBEAT"


def beat() -> None:
    """A rank shows that it is getting on. The trainer does so at each step, and other long work must too."""
    if path := os.environ.get(HEARTBEAT_VARIABLE):
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.write(str(time.monotonic_ns()))


def watch_heartbeat(path: Path, first_seconds: float, seconds: float, on_silence: Callable[[float], None]) -> None:
    """Collectives time out by themselves, but not where every rank is stuck outside one, as on a dead disk.

    Loading and compiling lie before the second beat, so up to there `first_seconds` applies.
    """
    os.environ[HEARTBEAT_VARIABLE] = str(path)

    def watch() -> None:
        last, beats, silence = "", 0, 0
        while silence <= (seconds if beats > 1 else first_seconds):
            time.sleep(1)  # Counted, not read from the clock, so that a suspended job does not seem hung.
            silence += 1
            with contextlib.suppress(OSError):
                if (now := path.read_text()) not in ("", last):
                    last, beats, silence = now, beats + 1, 0
        on_silence(silence)

    threading.Thread(target=watch, name="heartbeat", daemon=True).start()
