"""Faults that are a node's and not the job's. The batch script keeps later allocations off such a node.

A fault is a file `<allocation>@<node>` that holds one sentence, which the script can write and list too.
"""

from __future__ import annotations

import contextlib
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from oellm.files import write_text

FOLDER_VARIABLE = "OELLM_FAULTS"
# What CUDA says of a card or its driver. An illegal address or a failed assertion is a kernel's bug on any node.
_OF_THE_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|unspecified launch failure|CUDA (error: )?unknown error"
    r"|busy or unavailable|no CUDA-capable device|No CUDA GPUs are available|system not yet initialized"
    r"|CUDA driver initialization failed|Invalid access of peer GPU memory over nvlink|GPU is lost",
    re.IGNORECASE,
)
# torch's CPU allocator, cuBLAS, cuDNN and NCCL have no exception class for it.
_OF_LACKING_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED")


@dataclass(frozen=True)
class Fault:
    allocation: str
    node: str
    problem: str

    def __str__(self) -> str:
        return f"Node {self.node} had a fault: {self.problem}"


def this_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or platform.node()


def is_gpu_fault(error: BaseException) -> bool:
    return bool(_OF_THE_HARDWARE.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the job needs more memory than it has, which is no fault of the node."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # torch may not be imported.
        return True
    return isinstance(error, RuntimeError) and bool(_OF_LACKING_MEMORY.search(str(error)))


def write_fault(folder: Path, fault: Fault) -> None:
    folder.mkdir(exist_ok=True)
    write_text(folder / f"{fault.allocation}@{fault.node}", f"{fault.problem}\n")


def report_fault(allocation: str, problem: str) -> None:
    """Record a fault of this node, if a batch script has named a folder for that."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        with contextlib.suppress(OSError):
            write_fault(Path(folder), Fault(allocation, this_node(), problem))


def read_faults(folder: Path) -> list[Fault]:
    """The faults in a folder, the oldest first."""
    faults = []
    for path in sorted(folder.glob("[0-9]*@*"), key=os.path.getmtime):
        allocation, _, node = path.name.partition("@")
        faults.append(Fault(allocation, node, path.read_text(encoding="utf-8", errors="replace").strip()))
    return faults
