"""Keep each rank on the cores beside its GPU, where the copies between them are fastest. Memory follows the cores.

torchrun's own `--numa-binding` differs between releases of torch, and knows no least number of cores.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
from pathlib import Path

CORES_VARIABLE = "OELLM_CORES_OF_RANKS"
DRIVER = "libcuda.so.1"
SYSFS = Path("/sys")
FEWEST_CORES = 4  # For a rank's step, its loader, NCCL's threads and a save in the background.


def gpu_addresses(count: int) -> list[str]:
    """The PCI addresses of this job's GPUs, in CUDA's order. Asking takes none of their memory."""
    driver = ctypes.CDLL(DRIVER)
    addresses = []
    for index in range(count):
        device = ctypes.c_int()
        text = ctypes.create_string_buffer(32)
        # Each call returns 0 or an error code.
        if (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceGetPCIBusId(text, len(text), device)
        ):
            raise OSError(f"The driver gives no address for GPU {index}.")
        addresses.append(text.value.decode().lower())
    return addresses


def cores_beside(address: str) -> set[int]:
    """The cores of the NUMA node that a PCI device is attached to."""
    node = int((SYSFS / "bus/pci/devices" / address / "numa_node").read_text())
    cores: set[int] = set()
    for span in (SYSFS / f"devices/system/node/node{node}/cpulist").read_text().strip().split(","):
        first, _, last = span.partition("-")
        cores.update(range(int(first), int(last or first) + 1))
    return cores


def cores_of_ranks(ranks: int, allowed: set[int]) -> list[set[int]]:
    """The cores for each rank. Ranks on one NUMA node share its cores.

    The list is empty unless every rank gets enough, because all wait for the slowest.
    """
    try:
        chosen = [cores_beside(address) & allowed for address in gpu_addresses(ranks)]
    except (OSError, ValueError, AttributeError):  # No driver, or a machine that does not say.
        return []
    return chosen if _smallest_share(chosen) >= FEWEST_CORES else []


def _smallest_share(chosen: list[set[int]]) -> int:
    return min(len(cores) // chosen.count(cores) for cores in chosen)


def plan_binding(ranks: int) -> None:
    """Choose the ranks' cores. The launcher calls this before it starts ranks on GPUs."""
    chosen = cores_of_ranks(ranks, os.sched_getaffinity(0))
    os.environ[CORES_VARIABLE] = json.dumps([sorted(cores) for cores in chosen])
    if chosen:
        os.environ.setdefault("OMP_NUM_THREADS", str(_smallest_share(chosen)))


def bind_rank() -> None:
    """Move this rank to its cores. Call it early: only threads that start later inherit the binding."""
    with contextlib.suppress(OSError, LookupError, ValueError):
        cores = json.loads(os.environ[CORES_VARIABLE])[int(os.environ["LOCAL_RANK"])]
        os.sched_setaffinity(0, cores)
