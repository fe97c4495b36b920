"""One rank of the doctor's all-reduce."""

from __future__ import annotations

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from oellm.files import write_record
from oellm.processes import end_with_parent

REPEATS = 5


def main(private: Path) -> None:
    on_gpus, launcher_pid = json.loads((private / "settings").read_text())
    end_with_parent(launcher_pid)
    local_rank, backend = int(os.environ["LOCAL_RANK"]), "nccl" if on_gpus else "gloo"
    device = torch.device("cuda", local_rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group(backend, timeout=timedelta(minutes=2))
    ranks, megabytes = dist.get_world_size(), 256 if on_gpus else 16
    values = torch.full((megabytes << 18,), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(values)  # Also connects the ranks, which is not to be timed.
    is_right = bool((values == ranks * (ranks + 1) / 2).all())
    values.zero_()
    began = time.perf_counter()
    for _ in range(REPEATS):
        dist.all_reduce(values)
    values[0].item()  # Waits for the device.
    seconds = (time.perf_counter() - began) / REPEATS
    # As nccl-tests counts it: what each link carries in a ring.
    bandwidth = values.nbytes * 2 * (ranks - 1) / ranks / seconds / 1e9
    if local_rank == 0:
        result = {"ranks": ranks, "backend": backend, "megabytes": megabytes, "is_right": is_right}
        write_record(private / "result.json", {**result, "bus_gigabytes_per_second": bandwidth})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
