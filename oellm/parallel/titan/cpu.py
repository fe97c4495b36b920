"""TorchTitan on CPUs. Without an accelerator it assumes CUDA, and with one it always takes it."""

from __future__ import annotations

import importlib
import os
import resource
from types import SimpleNamespace
from typing import Any


def _nothing(*arguments: Any) -> None:
    return None


def _memory_stats(device: Any = None) -> dict[str, int]:
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "active_bytes.all.peak": peak_bytes,
        "reserved_bytes.all.peak": peak_bytes,
        "num_alloc_retries": 0,
        "num_ooms": 0,
    }


def use_cpu() -> None:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # The part of `torch.cuda` that TorchTitan calls; `torch.cpu` has no memory functions.
    device_module = SimpleNamespace(
        set_device=_nothing,
        synchronize=_nothing,
        empty_cache=_nothing,
        reset_peak_memory_stats=_nothing,
        current_device=lambda: 0,
        get_device_name=lambda device=None: "CPU",
        get_device_properties=lambda device=None: SimpleNamespace(total_memory=memory_bytes),
        memory_stats=_memory_stats,
    )
    # Each of these modules bound the two names when it was imported.
    for name in ("tools.utils", "distributed.utils", "distributed.parallel_dims", "components.metrics"):
        namespace = vars(importlib.import_module(f"torchtitan.{name}"))
        namespace["device_type"] = "cpu"
        if "device_module" in namespace:
            namespace["device_module"] = device_module
    # Experts are fed through a Triton kernel. TorchTitan ships a twin for CPUs, and never chooses it.
    kernels = vars(importlib.import_module("torchtitan.models.moe.kernels"))
    kernels["fill_indices_wrapper"] = kernels["fill_indices_cpu"]
