"""How a rank learns that the run should save and leave. `ballot` makes the ranks agree."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from oellm.files import is_full
from oellm.run.folder import RunFolder
from oellm.run.heartbeat import beat

REASONS = ("user", "time_limit", "preempted")
LOOK_SECONDS = 0.2  # A shared file system is not asked at every step of a fast run.


def on_stop_signal(handler: Callable[[str], None]) -> None:
    """Slurm warns of the time limit with USR1, and sends TERM to a job that it takes the nodes from."""
    terminated = "preempted" if "SLURM_JOB_ID" in os.environ else "user"
    reasons = {signal.SIGINT: "user", signal.SIGUSR1: "time_limit", signal.SIGTERM: terminated}
    for number in reasons:
        signal.signal(number, lambda received, frame: handler(reasons[signal.Signals(received)]))


def ask_to_stop(run: RunFolder, allocation: str | None, reason: str) -> None:
    try:
        run.request_stop(allocation, reason)
    except OSError as error:
        if not is_full(error):
            raise
        run.stop.touch()  # An empty file needs no block, and stands for the user's wish.


class StopWatch:
    """Watches for a signal, and for the file by which `oellm stop` and the launcher ask a run to stop."""

    def __init__(self, run: RunFolder, allocation: str, reads_file: bool) -> None:
        self._run = run
        self._allocation = allocation
        self._reads_file = reads_file
        self._reason: str | None = None
        self._next_look = 0.0
        on_stop_signal(self._note)

    def _note(self, reason: str) -> None:
        self._reason = self._reason or reason

    def reason(self) -> str | None:
        """Why this rank wants to stop, or None. Asking also shows the launcher that the rank is alive."""
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + LOOK_SECONDS
            beat()
            if self._reads_file:
                self._read_file()
        return self._reason

    def _read_file(self) -> None:
        stop = self._run.read_stop()
        if stop and stop["allocation"] in (None, self._allocation):
            self._note(stop["reason"] if stop["reason"] in REASONS else "user")
