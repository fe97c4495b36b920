"""What child processes need to know about their machine and their parent."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path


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
    """`python -m` would import from it before all else. Where oellm itself came from there, children need it too."""
    if Path(__file__).resolve().parents[1] != Path.cwd().resolve():
        os.environ["PYTHONSAFEPATH"] = "1"
