"""Processes: whether one still lives, which cores it may use, and how a child ends with its parent."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import threading
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Process:
    """A process, named so that no other on any machine has the same name."""

    machine: str  # Equal for processes that share their process ids.
    pid: int
    started: int  # Tells it from a later process with the same id. 0 where the system does not say.

    @classmethod
    def this(cls) -> Process:
        return cls(_this_machine(), os.getpid(), _start_of(os.getpid()) or 0)

    def is_alive(self) -> bool | None:
        """Whether it still runs, or None for a process of another machine."""
        if self.machine != _this_machine():
            return None
        try:
            os.kill(self.pid, 0)
        except (ProcessLookupError, OverflowError):
            return False
        except PermissionError:  # It is another user's.
            pass
        return _start_of(self.pid) in (None, self.started)


def _this_machine() -> str:
    facts = [platform.node()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:10]


def _start_of(pid: int) -> int | None:
    """When a process started, in ticks since the boot. It is -1 for a zombie, and None for a hidden process."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    if state in (b"Z", b"X"):
        return -1
    return int(fields[18])  # `starttime` in proc(5).


def usable_cores() -> int:
    """The cores that Slurm or a cpuset gave this process, which may be fewer than the node has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def children() -> list[int]:
    lists = Path("/proc/self/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


def end_with_parent(parent_pid: int) -> None:
    """Leave no orphan behind a killed parent: it would go on writing beside the job's restart."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def shut_out_working_folder() -> None:
    """Keep children that `python -m` starts from importing from the current folder, unless oellm lies there."""
    if Path(__file__).resolve().parents[1] != Path.cwd().resolve():
        os.environ["PYTHONSAFEPATH"] = "1"
