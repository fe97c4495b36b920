"""`[profiling]`: traces of torch's profiler, with TorchTitan's keys and file names.

TorchTitan's own `maybe_enable_profiling` fails without a GPU: it asks torch to trace the device None.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProfilingSettings:
    """The keys of `[profiling]`."""

    enable_profiling: bool
    save_traces_folder: str
    profile_freq: int
    profiler_active: int
    profiler_warmup: int


@contextlib.contextmanager
def profiling(settings: ProfilingSettings, run: Path, start_step: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step. The first step is the one after `start_step`."""
    if not settings.enable_profiling:
        yield lambda: None
        return
    last_written = start_step

    def write(profiler: torch.profiler.profile) -> None:
        nonlocal last_written
        step = start_step + profiler.step_num
        if step == last_written:  # The run has ended just as the next trace began.
            return
        last_written = step
        folder = run / settings.save_traces_folder / f"iteration_{step}"
        folder.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank{dist.get_rank()}_trace.json"))
        log.info("Wrote the profiler's trace to %s.", folder)

    untraced = settings.profile_freq - settings.profiler_warmup - settings.profiler_active
    schedule = torch.profiler.schedule(wait=untraced, warmup=settings.profiler_warmup, active=settings.profiler_active)
    with torch.profiler.profile(
        schedule=lambda steps_done: schedule(start_step + steps_done), on_trace_ready=write, record_shapes=True
    ) as profiler:
        yield profiler.step
