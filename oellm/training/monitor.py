"""What the launcher watches while its ranks train: that steps go on, and how busy the node's GPUs are."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oellm.errors import UserError
from oellm.files import read_record, write_record
from oellm.training.run_folder import RunFolder

HEARTBEAT_VARIABLE = "OELLM_HEARTBEAT"
GPU_SECONDS = 30.0
_QUERY = "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total"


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


def parse_gpus(output: str, visible: str | None) -> list[dict[str, float]]:
    """Without device cgroups, nvidia-smi lists the GPUs of other jobs too."""
    rows = [[field.strip() for field in line.split(",")] for line in output.splitlines()]
    rows = [row for row in rows if len(row) == 5 and all(re.fullmatch("[0-9]{1,9}", field) for field in row[2:])]
    names = (visible or "").split(",")
    own = [row for row in rows if row[0] in names or row[1] in names]
    return [
        {"utilisation": int(busy), "memory_gib": int(used) / 1024, "total_memory_gib": int(total) / 1024}
        for _, _, busy, used, total in (own if len(own) == len(names) else rows)
    ]


def record_gpu_use(run: RunFolder, node_rank: int) -> None:
    """Leaves the figures in the run folder, where `status` reads them without a step on the node."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
        output = subprocess.run(command, capture_output=True, text=True, timeout=GPU_SECONDS).stdout
        gpus = parse_gpus(output, os.environ.get("CUDA_VISIBLE_DEVICES"))
        write_record(run.logs / f"gpus-{node_rank}.json", {"time": time.time(), "gpus": gpus})


def watch_gpus(run: RunFolder, node_rank: int) -> None:
    def watch() -> None:
        while True:
            time.sleep(GPU_SECONDS)
            record_gpu_use(run, node_rank)

    threading.Thread(target=watch, name="gpu-use", daemon=True).start()


def read_gpu_use(run: RunFolder) -> dict[str, Any] | None:
    gpus: list[dict[str, float]] = []
    for path in run.logs.glob("gpus-*.json"):
        with contextlib.suppress(OSError, UserError):
            record = read_record(path)
            gpus += record["gpus"] if time.time() - record["time"] < 4 * GPU_SECONDS else []
    if not gpus:
        return None
    return {
        "count": len(gpus),
        "utilisation": sum(gpu["utilisation"] for gpu in gpus) / len(gpus),
        "least_utilisation": min(gpu["utilisation"] for gpu in gpus),
        **{name: max(gpu[name] for gpu in gpus) for name in ("memory_gib", "total_memory_gib")},
    }
