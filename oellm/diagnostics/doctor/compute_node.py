"""What a short job can tell of its node."""

from __future__ import annotations

import ctypes
import json
import os
import socket
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from oellm.diagnostics.finding import FAILED, NOTE, OK, Finding
from oellm.errors import RunError
from oellm.files import read_record
from oellm.launch import numa
from oellm.launch.torchrun import torchrun
from oellm.run import device
from oellm.run.layout import Layout

_WAIT_SECONDS = 300


def driver(wants_cpu: bool) -> tuple[Finding, int]:
    """And the number of GPUs that the other checks use."""
    import torch

    version = device.driver_cuda_version()
    if not wants_cpu and torch.cuda.is_available() and version:
        count, name = torch.cuda.device_count(), torch.cuda.get_device_name()
        detail = f"{count} x {name}; the driver runs CUDA {version // 1000}.{version % 1000 // 10}"
        return Finding("driver", OK, f"{detail}, and torch needs {torch.version.cuda}"), count
    granted = device.granted_gpus(os.environ)
    if wants_cpu or not (granted or torch.version.cuda):
        return Finding("driver", NOTE, f"no GPU is used (torch {torch.__version__}), so the checks run on CPUs"), 0
    cause = device.likely_cause(torch.version.cuda, version, os.environ)
    return Finding("driver", FAILED, f"torch cannot use a GPU ({granted or 'none was granted'}): {cause}"), 0


def binds(readable: Sequence[Path], writable: Sequence[Path]) -> Finding:
    problems = [f"{path} is not there" for path in readable if not os.access(path, os.R_OK)]
    for folder in (path for path in readable if path.is_dir() and os.access(path, os.R_OK)):
        problems += [f"{link} leads nowhere" for link in folder.iterdir() if not link.exists()][:1]
    for path in writable:
        try:
            with tempfile.TemporaryFile(dir=next(folder for folder in (path, *path.parents) if folder.exists())):
                pass
        except OSError as error:
            problems.append(f"{path} cannot be written ({error.strerror})")
    if problems:
        return Finding("binds", FAILED, f"{'; '.join(problems)}. Bind the folder, or use `oellm submit`, which does")
    return Finding("binds", OK, f"{len(readable)} path(s) can be read, and {len(writable)} written")


def infiniband(is_needed: bool, devices: Path = device.INFINIBAND) -> Finding:
    """`is_needed`: the profile expects it, and the job has several nodes."""
    ports = device.infiniband_ports(devices)
    bad = FAILED if is_needed else NOTE
    if not ports:
        return Finding("infiniband", bad, "no port is active, so nodes talk over TCP")
    rates = ", ".join(f"{port.parents[1].name} {(port / 'rate').read_text().strip()}" for port in ports)
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return Finding("infiniband", bad, f"{rates}, but the image has no libibverbs: build a CUDA stack")
    count = ctypes.c_int()
    verbs.ibv_get_device_list(ctypes.byref(count))
    if not count.value:
        return Finding("infiniband", bad, f"{rates}, but libibverbs opens none of them: is /dev/infiniband bound?")
    return Finding("infiniband", OK, rates)


def interface(wanted: str) -> Finding:
    """`wanted` is NCCL_SOCKET_IFNAME: prefixes, after `=` whole names, and after `^` those to leave out."""
    present, names = [name for _, name in socket.if_nameindex()], tuple(wanted.lstrip("^=").split(","))
    is_exact, excludes = "=" in wanted[:2], wanted.startswith("^")
    chosen = [name for name in present if (name in names if is_exact else name.startswith(names)) != excludes]
    if not chosen:
        problem = f"NCCL_SOCKET_IFNAME is {wanted}, and this node has only {', '.join(present)}"
        return Finding("interface", FAILED, f"{problem}. Correct it in your shell, or the profile's `environment`")
    return Finding("interface", OK, f"NCCL connects over {chosen[0]}")


def cores(ranks: int) -> Finding:
    allowed = os.sched_getaffinity(0)
    share = f"{len(allowed)} for {ranks} rank(s)"
    if len(allowed) < numa.FEWEST_CORES * ranks:
        return Finding("cores", NOTE, f"{share} are few. Give --cpus-per-task={numa.FEWEST_CORES * ranks} or more")
    if not numa.cores_of_ranks(ranks, allowed):
        problem = "the ranks stay unbound: the node names too few of them beside a GPU"
        return Finding("cores", NOTE, f"{share}, but {problem}. On a shared node, --exclusive helps")
    return Finding("cores", OK, f"{share}, each bound to its GPU's NUMA node")


def compiler(on_gpu: bool) -> Finding:
    import torch

    def function(x: torch.Tensor) -> torch.Tensor:
        return (x.sin() * x).sum()

    values, began = torch.linspace(0, 1, 1000, device="cuda" if on_gpu else "cpu"), time.monotonic()
    try:
        torch.testing.assert_close(torch.compile(function, fullgraph=True)(values), function(values))
    except Exception as error:  # Whatever the compilers raise.
        reason = " ".join(str(error).split())[:400]
        return Finding("compile", FAILED, f"{reason}. Until it is cured, train with --compile.enable=false")
    return Finding("compile", OK, f"torch.compile gave the right result in {time.monotonic() - began:.0f} s")


def all_reduce(layout: Layout, processes: int, on_gpus: bool) -> Finding:
    with tempfile.TemporaryDirectory(prefix="oellm-doctor-") as name:
        private = Path(name)
        (private / "settings").write_text(json.dumps([on_gpus, os.getpid()]))
        try:
            shared = Path.cwd() if os.access(".", os.W_OK) else Path.home()
            torchrun("oellm.diagnostics.doctor.all_reduce", private, shared, layout, processes, on_gpus, _WAIT_SECONDS)
        except RunError as error:
            return Finding("all-reduce", FAILED, str(error).rstrip("."))
        except Exception as error:  # torchrun's own, or a rank's.
            reason = f"{type(error).__name__}, after the messages above"
            return Finding("all-reduce", FAILED, f"{reason}. Check NCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO says more")
        result = read_record(private / "result.json")
    what = f"{result['megabytes']} MB over {result['ranks']} rank(s) on {layout.nodes} node(s) with {result['backend']}"
    if not result["is_right"]:
        return Finding("all-reduce", FAILED, f"{what} gave a wrong sum")
    if result["ranks"] == 1:
        return Finding("all-reduce", NOTE, f"{what}: one rank has no bandwidth to measure")
    return Finding("all-reduce", OK, f"{what}: {result['bus_gigabytes_per_second']:.3g} GB/s of bus bandwidth")
