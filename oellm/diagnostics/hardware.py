"""What a device is and how fast it multiplies, asked in a child process so that the caller never holds a GPU."""

from __future__ import annotations

import multiprocessing
import signal
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from oellm.processes import usable_cores
from oellm.run.device import driver_cuda_version

Result = TypeVar("Result")


def in_own_process(function: Callable[..., Result], *arguments: Any, seconds: float | None = None) -> Result:
    """After `seconds` an alarm ends the process, and this raises BrokenProcessPool."""
    alarm = (signal.ITIMER_REAL, seconds or 0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), signal.setitimer, alarm) as process:
        return process.submit(function, *arguments).result()


def describe_device(device: str) -> dict[str, Any]:
    import torch

    if device == "cpu":
        return {"device": "CPU", "devices": 1, "threads": torch.get_num_threads(), "has_float8": False}
    card = torch.cuda.get_device_properties(0)
    return {
        "device": card.name,
        "devices": torch.cuda.device_count(),
        "memory_gib": card.total_memory / 2**30,
        "capability": f"{card.major}.{card.minor}",
        "cores": usable_cores(),
        "cuda": torch.version.cuda,
        "driver_cuda": driver_cuda_version(),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        "cudnn": torch.backends.cudnn.version(),
        "has_float8": (card.major, card.minor) >= (8, 9),
    }


def matmul_flops(device: str, dtype: str) -> float:
    """The FLOP/s of the fastest of several bursts of large square matmuls."""
    import torch

    side = 8192 if device == "cuda" else 2048
    matmuls = 10 if device == "cuda" else 1
    left, right, result = torch.randn(3, side, side, device=device, dtype=getattr(torch, dtype))
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(matmuls):
            torch.mm(left, right, out=result)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 * matmuls / min(seconds)
