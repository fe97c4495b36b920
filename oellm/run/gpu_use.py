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
    """The job's GPUs in nvidia-smi's answer. `visible` is CUDA_VISIBLE_DEVICES."""
    visible_names = (visible or "").split(",")
    all_gpus, own_gpus = [], []
    for line in output.splitlines():
        fields = [field.strip() for field in line.split(",")]
        if len(fields) != 5 or not all(re.fullmatch("[0-9]{1,9}", field) for field in fields[2:]):
            continue
        index, uuid, percent, used_mib, total_mib = fields
        gpu = {
            "utilisation": int(percent),
            "memory_gib": int(used_mib) / 1024,
            "total_memory_gib": int(total_mib) / 1024,
        }
        all_gpus.append(gpu)
        if index in visible_names or uuid in visible_names:
            own_gpus.append(gpu)
    # Without device cgroups nvidia-smi lists the GPUs of other jobs too. With them, it may number the job's anew.
    return own_gpus if len(own_gpus) == len(visible_names) else all_gpus


def record_gpu_use(run: RunFolder, node_rank: int) -> None:
    """Write the GPUs' use into the run folder, where `status` reads it without starting anything on the node."""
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
    """A summary over all nodes that have written lately, or None if none has."""
    gpus: list[dict[str, float]] = []
    for path in run.logs.glob("gpus-*.json"):
        with contextlib.suppress(OSError, UserError):
            record = read_record(path)
            if time.time() - record["time"] < 4 * GPU_SECONDS:
                gpus += record["gpus"]
    if not gpus:
        return None
    return {
        "count": len(gpus),
        "utilisation": sum(gpu["utilisation"] for gpu in gpus) / len(gpus),
        "least_utilisation": min(gpu["utilisation"] for gpu in gpus),
        "memory_gib": max(gpu["memory_gib"] for gpu in gpus),
        "total_memory_gib": max(gpu["total_memory_gib"] for gpu in gpus),
    }
