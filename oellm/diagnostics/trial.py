"""One short run in a process of its own, which may run out of memory, and what its `metrics.jsonl` shows."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm.config.overrides import as_flags
from oellm.errors import RunError, UserError
from oellm.processes import shut_out_working_folder
from oellm.run.folder import RunFolder

# The first logged step compiles, and the window after it fills the allocator and makes the optimiser's state.
WARM_LINES = 2
_LACK_OF_MEMORY = re.compile(
    "out of memory|OutOfMemoryError|can't allocate memory|MemoryError|bad_alloc|ALLOC_FAILED|lack of memory"
)


class OutOfMemory(RunError):
    """The settings need more than the device has."""


@dataclass(frozen=True)
class Trial:
    lines: list[dict[str, Any]]
    launched: float

    @property
    def _logged(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if "time" in line and "loss" in line]

    @property
    def rates(self) -> list[float]:
        """Tokens a second from each logged step to the next, by the wall clock."""
        warm = self._logged[WARM_LINES - 1 :]
        return [(end["tokens"] - start["tokens"]) / (end["time"] - start["time"]) for start, end in zip(warm, warm[1:])]

    @property
    def tokens_per_second(self) -> float:
        return statistics.median(self.rates)

    @property
    def memory_gib(self) -> float:
        return max(line["memory_gib"] for line in self._logged[1:])

    @property
    def first_step_seconds(self) -> float:
        return self._logged[0]["time"] - self.launched

    def by_step(self, figure: str) -> dict[int, float]:
        return {line["step"]: line[figure] for line in self.lines if figure in line}


def run_trial(command: Sequence[str], run: RunFolder, variables: Mapping[str, str] | None = None) -> Trial:
    shut_out_working_folder()
    launched = time.time()
    ended = subprocess.run(
        command, env={**os.environ, **(variables or {})}, capture_output=True, text=True, errors="replace"
    )
    if not ended.returncode:
        return Trial(list(run.read_metrics()), launched)
    cause = ended.stderr.rpartition("\nerror: ")[2].removeprefix("error: ").strip()
    if _LACK_OF_MEMORY.search(ended.stderr):
        raise OutOfMemory(cause)
    raise (UserError if ended.returncode == UserError.exit_code else RunError)(cause[-2000:])


def train_trial(
    arguments: Sequence[str | Path],
    run: RunFolder,
    settings: Mapping[str, Any],
    processes: int = 1,
    variables: Mapping[str, str] | None = None,
) -> Trial:
    flags = as_flags({**settings, "job.dump_folder": str(run.path)})
    command = [sys.executable, "-m", "oellm", "train", *map(str, arguments), *flags, f"--nproc={processes}"]
    return run_trial(command, run, variables)


def own_caches(folder: Path) -> dict[str, str]:
    """Variables under which trials find nothing that was compiled before, and leave nothing behind."""
    names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "OELLM_CACHE_DIR")
    return {name: str(folder / name.lower()) for name in names}
