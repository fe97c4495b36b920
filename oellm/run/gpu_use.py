"""How busy a node's GPUs are: written by the launcher, and read by `status`."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import threading
import time
from typing import Any

from oellm.errors import UserError
from oellm.files import read_record, write_record
from oellm.run.folder import RunFolder

GPU_SECONDS = 30.0
_QUERY = "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total"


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
