"""The temporary folder of a build. On a network file system, an unprivileged build is slow or fails."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from oellm.cluster.image.stacks import Stack

MOUNTS = Path("/proc/self/mounts")
# Sites name a node's own disk in one of these variables, or keep it in one of these folders.
VARIABLES = ("TMPDIR", "SLURM_TMPDIR", "LOCALSCRATCH")
FOLDERS = ("/tmp", "/var/tmp", "/scratch_local", "/local", "/dev/shm")
_IN_MEMORY = ("tmpfs", "ramfs")
_NETWORKED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "cifs", "smb", "afs", "9p", "fuse")
_CPU_GB, _CUDA_GB = 5, 16  # The unpacked image, its wheels, and the packed image.


@dataclass(frozen=True)
class Scratch:
    folder: Path
    warning: str | None = None

    def variables(self) -> dict[str, str]:
        """Apptainer and SingularityCE each read their own."""
        folders = {"TMPDIR": str(self.folder), "CACHEDIR": _users("CACHEDIR")}
        prefixes = ("APPTAINER", "SINGULARITY")
        return {f"{prefix}_{name}": value for name, value in folders.items() if value for prefix in prefixes}


@dataclass(frozen=True)
class _Disk:
    folder: Path
    kind: str  # Of its file system.
    may_execute: bool
    free_gb: float

    def flaw(self, needed_gb: int) -> str | None:
        if not self.may_execute:
            return "is mounted with noexec"
        if self.free_gb < needed_gb:
            return f"has {self.free_gb:.1f} GB free"
        return f"is on {self.kind}" if self.kind.startswith(_NETWORKED) else None


def choose_scratch(stack: Stack, last_resort: Path) -> Scratch:
    """The user's own, else a local disk with room, else memory with room."""
    needed_gb = _CUDA_GB if stack.has_cuda else _CPU_GB
    if chosen := _users("TMPDIR"):
        disks = [_disk(Path(chosen))]
    else:
        named = [*filter(None, map(os.environ.get, VARIABLES)), *FOLDERS]
        disks = [_disk(Path(name)) for name in named if os.path.isdir(name) and os.access(name, os.W_OK)]
        disks.append(_disk(last_resort))
    if good := [disk for disk in disks if not disk.flaw(needed_gb)]:
        return Scratch(min(good, key=lambda disk: disk.kind in _IN_MEMORY).folder)
    best = max(disks, key=lambda disk: (disk.may_execute, disk.free_gb))
    remedy = f"If the build fails, point APPTAINER_TMPDIR at a local disk with {needed_gb} GB free."
    return Scratch(best.folder, f"The build's temporary folder {best.folder} {best.flaw(needed_gb)}. {remedy}")


def _users(name: str) -> str | None:
    value = os.environ.get(f"APPTAINER_{name}") or os.environ.get(f"SINGULARITY_{name}")
    return os.path.abspath(value) if value else None  # The build runs in another folder.


def _disk(folder: Path) -> _Disk:
    real = next(path for path in (folder.resolve(), *folder.resolve().parents) if os.path.exists(path))
    kind, options, depth = "", "", -1
    for line in MOUNTS.read_text(errors="replace").splitlines():
        _, point, its_kind, its_options, *_ = line.split()
        mount = Path(point.replace("\\040", " "))
        if real.is_relative_to(mount) and len(mount.parts) >= depth:  # A later mount hides an earlier one.
            kind, options, depth = its_kind, its_options, len(mount.parts)
    return _Disk(folder.absolute(), kind, "noexec" not in options.split(","), shutil.disk_usage(real).free / 1e9)
