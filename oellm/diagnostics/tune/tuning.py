"""`tune` on each node of an allocation. The first node picks each trial, and tells the others through a folder."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oellm import console
from oellm.cluster.submitting.launched_job import read_job
from oellm.config.job import Job
from oellm.diagnostics.gpu_check import kernels
from oellm.diagnostics.trial import OutOfMemory, Trial, train_trial
from oellm.diagnostics.tune.search import ROWS, Search, Settings
from oellm.errors import RunError, UserError
from oellm.files import read_record, write_record
from oellm.planning.choices import Machine, choose
from oellm.planning.degrees import REPLICATE
from oellm.planning.estimate import MODE, REDUCE_ONCE, RESHARD
from oellm.planning.plan import Plan, make_plan
from oellm.run.device import infiniband_ports, ranks_on_node
from oellm.run.folder import RunFolder
from oellm.run.layout import Layout, read_layout

_QUIET = ["checkpoint.enable", "validation.enable", "benchmarks.enable", "parameter_logging.enabled"]
_QUIET += ["metrics.enable_tensorboard", "metrics.enable_wandb"]
LOG_STEPS = 2


class _OutOfTime(Exception):
    pass


def tune(arguments: Sequence[str], processes: int | None, steps: int, minutes: float) -> dict[str, Any] | None:
    """None on every node but the first. The job's own run folder is left alone."""
    layout, job = read_layout(os.environ), read_job(arguments)
    processes = ranks_on_node(job, processes)
    with contextlib.ExitStack() as stack:
        if layout.nodes == 1:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="oellm-tune-")))
        else:
            name = f".tune-{layout.allocation}-{os.environ.get('SLURM_STEP_ID')}"
            folder = RunFolder(job["job.dump_folder"]).path.parent / name
        job["job.dump_folder"] = str(folder / "unused")
        plan = make_plan(job, layout.nodes * processes)
        trials = _Trials(arguments, _shortened(plan, steps), processes, layout, folder, job)
        if layout.node_rank:
            trials.follow()
            return None
        folder.mkdir(parents=True, exist_ok=True)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(trials.dismiss)
        return _lead(plan, layout, trials, time.monotonic() + 60 * minutes)


def _shortened(plan: Plan, steps: int) -> Settings:
    """The job's first steps, with its own schedule and global batch."""
    job = plan.job
    return {
        **dict.fromkeys(_QUIET, False),
        "training.tokens": None,
        "training.steps": plan.start.cursor.step + steps,
        "training.global_batch_size": job["training.global_batch_size"],
        "lr_scheduler.lr_steps": plan.rates.schedule_steps,
        "metrics.log_freq": LOG_STEPS,
    }


def _lead(plan: Plan, layout: Layout, trials: _Trials, deadline: float) -> dict[str, Any]:
    room = (
        kernels.in_own_process(kernels.hardware, "cuda")["memory_gib"]
        if plan.job["training.device"] == "cuda"
        else None
    )
    plan = choose(plan, Machine(layout.nodes, room, bool(infiniband_ports())))
    tried: list[dict[str, Any]] = []

    def measure(settings: Settings) -> float | None:
        if tried and time.monotonic() > deadline:
            raise _OutOfTime
        trial = trials.lead(settings)
        rate, memory = (trial.tokens_per_second, trial.memory_gib) if trial else (None, None)
        tried.append({"settings": settings, "tokens_per_second": rate, "memory_gib": memory})
        outcome = f"{rate:,.0f} tokens/s, {memory:.1f} GiB" if trial else "out of memory"
        console.note(f"{_describe(settings)}: {outcome}")
        return rate

    search, is_complete = Search(plan, layout.nodes, room, measure), True
    try:
        search.run()
    except _OutOfTime:
        is_complete = False
    if not (best := search.best):
        remedy = "Use more nodes, shorter rows, or tensor or pipeline parallelism" if is_complete else "Raise --minutes"
        raise RunError(f"None of the settings fits in memory, of {len(tried)} that were tried. {remedy}.")
    return {
        "best": {"training.global_batch_size": plan.job["training.global_batch_size"], **best},
        "tokens_per_second": max(rate or 0 for _, rate in search.results),
        "tokens_per_second_as_written": next((rate for s, rate in search.results if s == search.start), None),
        "complete": is_complete,
        "trials": tried,
    }


def _describe(settings: Settings) -> str:
    words = [f"{settings[ROWS]} row(s)", f"recomputation {settings[MODE]}", f"{settings[REPLICATE]} copies"]
    return ", ".join([*words, f"reshard {settings[RESHARD]}", *["reduce once"] * settings[REDUCE_ONCE]])


class _Trials:
    def __init__(
        self, arguments: Sequence[str], common: Settings, processes: int, layout: Layout, folder: Path, job: Job
    ) -> None:
        self._arguments, self._common, self._processes = arguments, common, processes
        self._layout, self._folder, self._numbers = layout, folder, itertools.count()
        self._patience = 4 * job["comm.init_timeout_seconds"]

    def lead(self, settings: Settings) -> Trial | None:
        number = next(self._numbers)
        write_record(self._folder / f"order-{number}.json", {"settings": settings})
        trial, failure = self._run(number, settings)
        others = [self._await(f"outcome-{number}-{node}.json") for node in range(1, self._layout.nodes)]
        if isinstance(failure, OutOfMemory) or any(outcome["out_of_memory"] for outcome in others):
            return None
        if failure:
            raise failure
        return trial

    def dismiss(self) -> None:
        number = next(self._numbers)
        write_record(self._folder / f"order-{number}.json", {"settings": None})
        for node in range(1, self._layout.nodes):
            self._await(f"outcome-{number}-{node}.json")

    def follow(self) -> None:
        for number in self._numbers:
            settings = self._await(f"order-{number}.json")["settings"]
            failure = self._run(number, settings)[1] if settings else None
            outcome = self._folder / f"outcome-{number}-{self._layout.node_rank}.json"
            with contextlib.suppress(FileNotFoundError):  # The first node removes the folder once it has read the last.
                write_record(outcome, {"out_of_memory": isinstance(failure, OutOfMemory)})
            if not settings:
                return

    def _run(self, number: int, settings: Settings) -> tuple[Trial | None, Exception | None]:
        run = RunFolder(self._folder / f"trial-{number}")
        try:
            return train_trial(self._arguments, run, {**self._common, **settings}, self._processes), None
        except (RunError, UserError) as failure:
            return None, failure

    def _await(self, name: str) -> dict[str, Any]:
        deadline = time.monotonic() + self._patience
        # Listing the folder makes NFS forget that the file was missing.
        while not (self._folder.is_dir() and name in os.listdir(self._folder)):
            if time.monotonic() > deadline:
                raise RunError(f"Another node did not write {self._folder / name}. Do all nodes see that folder?")
            time.sleep(0.2)
        return read_record(self._folder / name)
