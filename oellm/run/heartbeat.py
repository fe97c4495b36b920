"""The heartbeat by which the launcher knows that its ranks make progress: a file that they rewrite."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

HEARTBEAT_VARIABLE = "OELLM_HEARTBEAT"


def beat() -> None:
    """Show that this rank makes progress. Each training step does so, and other long work must too."""
    if path := os.environ.get(HEARTBEAT_VARIABLE):
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.write(str(time.monotonic_ns()))


def watch_heartbeat(path: Path, first_seconds: float, seconds: float, on_silence: Callable[[float], None]) -> None:
    """Start a thread that calls `on_silence` once no rank has beaten for `seconds`.

    Collectives time out by themselves, but not where every rank is stuck outside one, as on a dead disk.
    Loading and compiling come before the second beat, so until then the limit is `first_seconds`.
    """
    os.environ[HEARTBEAT_VARIABLE] = str(path)

    def watch() -> None:
        last_beat = ""
        limit = first_seconds
        silence = 0  # Counted, not read from the clock, so that a suspended job does not seem hung.
        while silence <= limit:
            time.sleep(1)
            silence += 1
            with contextlib.suppress(OSError):
                newest_beat = path.read_text()
                if newest_beat and newest_beat != last_beat:
                    if last_beat:
                        limit = seconds
                    last_beat = newest_beat
                    silence = 0
        on_silence(silence)

    threading.Thread(target=watch, name="heartbeat", daemon=True).start()
