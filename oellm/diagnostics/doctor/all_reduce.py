"""One rank of the doctor's all-reduce."""

from __future__ import annotations

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from oellm.files import read_record, write_record
from oellm.processes import end_with_parent

REPEATS = 5


def main(private: Path) -> None:
    settings = read_record(private / "settings.json")
    end_with_parent(settings["launcher_pid"])
    local_rank = int(os.environ["LOCAL_RANK"])
    if settings["on_gpus"]:
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        backend = "nccl"
        megabytes = 256
    else:
        device = torch.device("cpu")
        backend = "gloo"
        megabytes = 16
    dist.init_process_group(backend, timeout=timedelta(minutes=2))
    ranks = dist.get_world_size()
    values = torch.full((megabytes * 2**20 // 4,), dist.get_rank() + 1.0, device=device)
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
