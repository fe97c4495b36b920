"""TensorBoard and Weights & Biases behind one interface, for the first rank.

Neither can end or stall a run. One that fails is given up, and training continues: metrics.jsonl is the record.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm.config.job import Job
from oellm.dashboards.event_file import EventFile
from oellm.dashboards.weights_and_biases import FINISH_SECONDS, START_SECONDS, WandbRun, WandbSettings
from oellm.errors import first_line
from oellm.planning.dashboards import wandb_mode
from oellm.run.heartbeat import beat

TENSORBOARD_CLOSE_SECONDS = 20
WANDB_CLOSE_SECONDS = START_SECONDS + FINISH_SECONDS + 20  # A short run may end before W&B has started.
MOST_WAITING_CALLS = 20_000  # Behind a call that hangs, they would fill the memory.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DashboardSettings:
    """Where the dashboards write. None turns one off."""

    tensorboard_folder: Path | None
    wandb: WandbSettings | None

    @classmethod
    def of(cls, job: Job, run_folder: Path) -> DashboardSettings:
        tensorboard_folder = None
        if job["metrics.enable_tensorboard"]:
            tensorboard_folder = run_folder / job["metrics.save_tb_folder"]
        wandb = None
        mode = wandb_mode(job)
        if job["metrics.enable_wandb"] and mode != "disabled":
            wandb = WandbSettings(run_folder, mode == "online", job["metrics.wandb_project"], job.tables())
        return cls(tensorboard_folder, wandb)


class Dashboards:
    """Sends metrics to the dashboards that are on. No method but `close` waits for them."""

    def __init__(self, settings: DashboardSettings, step: int) -> None:
        """The run continues after `step`. What an earlier allocation logged for later steps is replaced."""
        self._tensorboard_thread: _Thread | None = None
        if settings.tensorboard_folder:
            self._events = EventFile(settings.tensorboard_folder, step + 1)
            self._tensorboard_thread = _Thread("TensorBoard")
            self._tensorboard_thread.call(self._events.flush)
        self._wandb_thread: _Thread | None = None
        if settings.wandb:
            self._wandb = WandbRun(settings.wandb)
            self._wandb_thread = _Thread("Weights & Biases")
            self._wandb_thread.call(self._wandb.start)

    def log_scalars(self, step: int, tags: Mapping[str, Any]) -> None:
        """Log a value for each tag. A value of None is left out."""
        known = {tag: value for tag, value in tags.items() if value is not None}
        self._to_tensorboard(lambda events: events.add_scalars(known, step))
        if self._wandb_thread:
            self._wandb_thread.call(lambda: self._wandb.log(known, step))

    def log_histogram(self, step: int, tag: str, values: Any, bins: int) -> None:
        self._to_tensorboard(lambda events: events.add_histogram(tag, values, step, bins))

    def log_text(self, step: int, tag: str, markdown: str) -> None:
        self._to_tensorboard(lambda events: events.add_text(tag, markdown, step))

    def close(self) -> None:
        if self._tensorboard_thread:
            self._tensorboard_thread.close(TENSORBOARD_CLOSE_SECONDS)
        if self._wandb_thread:
            self._wandb_thread.call(self._wandb.finish)
            self._wandb_thread.close(WANDB_CLOSE_SECONDS)

    def _to_tensorboard(self, add: Callable[[EventFile], None]) -> None:
        def write() -> None:
            add(self._events)
            self._events.flush()

        if self._tensorboard_thread:
            self._tensorboard_thread.call(write)


class _Thread:
    """Makes one dashboard's calls in their order. After the first that fails, it makes no more."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None ends the thread.
        self._is_given_up = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], None]) -> None:
        if self._calls.qsize() >= MOST_WAITING_CALLS:
            self._give_up("it does not keep up")
        if not self._is_given_up:
            self._calls.put(function)

    def close(self, seconds: float) -> None:
        """Wait at most `seconds` for the calls that are left."""
        self._calls.put(None)
        deadline = time.monotonic() + seconds
        while self._thread.is_alive() and time.monotonic() < deadline:
            beat()  # The launcher must not take this wait for a hang.
            self._thread.join(min(seconds, 1))
        if self._thread.is_alive():
            self._give_up(f"it did not finish within {seconds:g} s")

    def _work(self) -> None:
        while not self._is_given_up:
            function = self._calls.get()
            if function is None:
                return
            try:
                function()
            except Exception as error:  # Libraries, services and disks fail in many ways.
                self._give_up(getattr(error, "strerror", None) or first_line(error) or type(error).__name__)

    def _give_up(self, reason: str) -> None:
        if not self._is_given_up:
            self._is_given_up = True
            log.warning("%s gets nothing more from this allocation: %s.", self._name, reason.rstrip("."))
