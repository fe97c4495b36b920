"""TensorBoard's event file, written by the thread that calls `flush`.

torch's `SummaryWriter` writes in a thread that nobody watches, which dies with a traceback when the disk fills.
"""

from __future__ import annotations

import io
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from torch.utils.tensorboard import summary


class EventFile:
    """Collects events in memory until `flush`."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard discards what earlier files hold from `first_step` on."""
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.0"
        self._pending = io.BytesIO()
        self._add(first_step, file_version="brain.Event:2")
        self._add(first_step, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, tags: Mapping[str, Any], step: int) -> None:
        for tag, value in tags.items():
            self._add(step, summary=summary.scalar(tag, value))

    def add_text(self, tag: str, text: str, step: int) -> None:
        self._add(step, summary=summary.text(tag, text))

    def add_histogram(self, tag: str, values: Any, step: int, bins: int) -> None:
        self._add(step, summary=summary.histogram(tag, values, bins))

    def flush(self) -> None:
        """Append the events to the file. No other method touches the disk."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(self._pending.getvalue())
        self._pending = io.BytesIO()

    def _add(self, step: int, **content: Any) -> None:
        RecordWriter(self._pending).write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
