"""Choose between GPUs and CPUs. A job that was given GPUs never ends up on CPUs unasked."""

from __future__ import annotations

import ctypes
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from oellm import console
from oellm.errors import NodeError, UserError

GPUS_VARIABLE = "OELLM_GPUS_ON_NODE"  # A batch script sets it where Slurm does not count GPUs.
SHARED_GPUS_VARIABLE = "OELLM_SHARED_GPUS"  # `gpu-check` sets it to the number of GPUs, if it starts more ranks.
INFINIBAND = Path("/sys/class/infiniband")
_OLDEST_DRIVER = {12: 525, 13: 580}  # By CUDA's major version.
# Dense bf16, from NVIDIA's data sheets, by words of the card's name. The first match counts.
_PEAK_TFLOPS = {
    "MIG": None,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
}


def peak_tflops(device_name: str) -> float | None:
    """A GPU's peak in dense bf16, or None where it is not known."""
    for name, peak in _PEAK_TFLOPS.items():
        if re.search(rf"\b{name}\b", device_name):
            return peak
    return None


def granted_gpus(environment: Mapping[str, str]) -> str | None:
    """The variable that shows this job was given GPUs, as NAME=value."""
    no_gpus = {
        "CUDA_VISIBLE_DEVICES": ("", "-1", "NoDevFiles"),
        "SLURM_GPUS_ON_NODE": ("", "0"),  # A count, where the others list devices.
        "SLURM_STEP_GPUS": ("",),
        "SLURM_JOB_GPUS": ("",),
        GPUS_VARIABLE: ("", "0"),
    }
    for name, nothing in no_gpus.items():
        if environment.get(name, "").strip() not in nothing:
            return f"{name}={environment[name]}"
    return None


def counted_gpus(environment: Mapping[str, str]) -> int:
    """How many GPUs the job has on this node, less those that the user hides. 0 where that is not known."""
    count = environment.get("SLURM_GPUS_ON_NODE") or environment.get(GPUS_VARIABLE, "")
    if not count.isdecimal():
        return 0
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return int(count)
    if "MIG" in visible:  # CUDA shows one MIG slice only.
        return 1
    return min(int(count), len(visible.split(",")))


def driver_cuda_version() -> int | None:
    """The newest CUDA that the driver runs, as 1000 * major + 10 * minor. None if it cannot be loaded."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def likely_cause(torch_cuda: str | None, driver: int | None, environment: Mapping[str, str]) -> str:
    """Why torch sees no GPU, with the remedy. `torch_cuda` is the CUDA version that torch was built for."""
    in_image = "APPTAINER_CONTAINER" in environment or "SINGULARITY_CONTAINER" in environment
    causes = []
    if torch_cuda is None:
        remedy = "build the image with STACK=cuda13 or for your cluster" if in_image else "install a CUDA build"
        causes.append(f"this torch is built for CPUs only ({remedy})")
    if driver is None:
        remedy = "start the image with `apptainer run --nv`" if in_image else "is this a GPU node?"
        causes.append(f"the NVIDIA driver's libcuda.so.1 cannot be loaded ({remedy})")
    elif torch_cuda:
        major, rest = divmod(driver, 1000)
        needed = int(torch_cuda.split(".")[0])
        if major < needed:
            causes.append(
                f"the driver is too old: it runs CUDA {major}.{rest // 10}, and this torch needs "
                f"CUDA {needed}, from driver {_OLDEST_DRIVER.get(needed, 'of that release')} (use the cuda12 stack)"
            )
    if causes:
        return ", and ".join(causes)
    if "CUDA_VISIBLE_DEVICES" in environment:
        return f'CUDA_VISIBLE_DEVICES="{environment["CUDA_VISIBLE_DEVICES"]}" names no working GPU (see nvidia-smi)'
    return "the driver shows no working GPU (see nvidia-smi)"


def compiler_hazard(torch_version: str, device_name: str) -> str | None:
    """What to tell the user of a compiled run that has diverged, if torch is known to cause that on this card."""
    if not (torch_version.startswith("2.10.") and "A100" in device_name):
        return None
    return (
        "Others have seen NaNs from compiling with torch 2.10 on A100s. "
        "To rule that out, run again with --compile.enable=false."
    )


def infiniband_ports(devices: Path = INFINIBAND) -> list[Path]:
    """This node's active InfiniBand ports. RoCE counts too: NCCL reaches it through the same verbs."""
    return [port for port in sorted(devices.glob("*/ports/*")) if "ACTIVE" in (port / "state").read_text()]


def usable_gpus(device: str, setting: str = "training.device") -> int:
    """How many of this node's GPUs to use, or 0 for CPUs.

    `device` is "auto", "cpu" or "cuda", and `setting` is the key or flag that gave it, for messages.
    """
    if device == "cpu":
        return 0
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `likely_cause` says the same, with the remedy.
        if torch.cuda.is_available():
            return torch.cuda.device_count()

    demand = None
    if granted := granted_gpus(os.environ):
        demand = f"This job was given GPUs ({granted})"
    elif device == "cuda":
        demand = f'{setting} is "cuda"'
    elif not Path("/dev/nvidiactl").exists():
        return 0
    cause = likely_cause(torch.version.cuda, driver_cuda_version(), os.environ)
    if not demand:
        console.warn(f"This machine has a GPU, but the job runs on CPUs: {cause}.")
        return 0
    error_class = NodeError if torch.version.cuda else UserError  # A build for CPUs fails on every node.
    raise error_class(
        f"{demand}, but torch cannot use a GPU. Likely cause: {cause}. "
        f"To use CPUs on purpose, pass --{setting.lstrip('-')}=cpu."
    )


def ranks_on_node(gpus: int, asked: int | None) -> int:
    """Return the number of ranks to start on a node with this many usable GPUs."""
    if asked and os.environ.get(SHARED_GPUS_VARIABLE):
        return asked
    counted = counted_gpus(os.environ)
    if gpus and asked and asked > gpus:
        # Under Slurm the job is taken to have been given what it asks for, unless a count says otherwise.
        was_given_them = asked <= counted if counted else "SLURM_JOB_ID" in os.environ
        error_class = NodeError if was_given_them else UserError
        raise error_class(f"--nproc is {asked}, but this node shows {gpus} GPU(s).")
    if gpus and not asked and counted > gpus:
        raise NodeError(
            f"This job was given {counted} GPUs, but this node shows {gpus}. To use those, pass --nproc={gpus}."
        )
    return asked or gpus or 1
