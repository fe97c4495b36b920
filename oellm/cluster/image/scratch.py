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
# Room for the unpacked image, its wheels, and the packed image.
_CPU_GB = 5
_CUDA_GB = 16


@dataclass(frozen=True)
class Scratch:
    folder: Path
    warning: str | None = None

    def variables(self) -> dict[str, str]:
        """Apptainer and SingularityCE each read their own."""
        variables = dict.fromkeys(("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"), str(self.folder))
        if cache := _chosen_folder("CACHEDIR"):
            variables |= dict.fromkeys(("APPTAINER_CACHEDIR", "SINGULARITY_CACHEDIR"), cache)
        return variables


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
        if self.kind.startswith(_NETWORKED):
            return f"is on {self.kind}"
        return None


def choose_scratch(stack: Stack, last_resort: Path) -> Scratch:
    """Choose the user's own folder, else a local disk with room, else memory with room."""
    needed_gb = _CUDA_GB if stack.has_cuda else _CPU_GB
    if chosen := _chosen_folder("TMPDIR"):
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


def _chosen_folder(name: str) -> str | None:
    value = os.environ.get(f"APPTAINER_{name}") or os.environ.get(f"SINGULARITY_{name}")
    return os.path.abspath(value) if value else None  # The build runs in another folder.


def _disk(folder: Path) -> _Disk:
    """Describe the file system that holds `folder`, or will hold it."""
    existing = folder.resolve()
    while not os.path.exists(existing):
        existing = existing.parent
    kind = options = ""
    depth = -1
    for line in MOUNTS.read_text(errors="replace").splitlines():
        _, point, its_kind, its_options, *_ = line.split()
        mount = Path(point.replace("\\040", " "))
        if existing.is_relative_to(mount) and len(mount.parts) >= depth:  # A later mount hides an earlier one.
            kind = its_kind
            options = its_options
            depth = len(mount.parts)
    may_execute = "noexec" not in options.split(",")
    return _Disk(folder.absolute(), kind, may_execute, free_gb=shutil.disk_usage(existing).free / 1e9)
