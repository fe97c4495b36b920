"""A dashboard's calls are made in a thread of their own, so that none can end or hold the training."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable

from oellm.errors import first_line
from oellm.run.heartbeat import beat

MOST_WAITING_CALLS = 20_000  # Behind a call that hangs, they would fill the memory.
log = logging.getLogger(__name__)


class Background:
    """Makes calls in their order. After the first that fails, it makes no more."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_given_up = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], None]) -> None:
        if self._calls.qsize() >= MOST_WAITING_CALLS:
            self._give_up("it does not keep up")
        if not self._is_given_up:
            self._calls.put(function)

    def close(self, seconds: float) -> None:
        """Waits so long at most for the calls that are left."""
        self._calls.put(None)
        deadline = time.monotonic() + seconds
        while self._thread.is_alive() and time.monotonic() < deadline:
            beat()  # The launcher must not take this wait for a hang.
            self._thread.join(min(seconds, 1))
        if self._thread.is_alive():
            self._give_up(f"it did not finish within {seconds:g} s")

    def _work(self) -> None:
        while not self._is_given_up and (function := self._calls.get()):
            try:
                function()
            except Exception as error:  # Libraries, services and disks fail in many ways.
                self._give_up(getattr(error, "strerror", None) or first_line(error) or type(error).__name__)

    def _give_up(self, reason: str) -> None:
        if not self._is_given_up:
            self._is_given_up = True
            log.warning("%s gets nothing more from this allocation: %s.", self._name, reason.rstrip("."))
