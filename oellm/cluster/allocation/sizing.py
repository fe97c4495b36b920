"""How long a run's jobs are, and how many. Slurm starts short jobs sooner, in the gaps between long ones."""

from __future__ import annotations

import math
from dataclasses import dataclass

from oellm.cluster.allocation.resources import Resources, in_hours
from oellm.cluster.slurm.durations import in_words, next_limit
from oellm.evaluation.validation_set import ValidationSequences
from oellm.planning import estimate
from oellm.planning.plan import Plan

START_UP_SECONDS = 600  # The container, NCCL, reading a checkpoint, and compiling.
MARGIN = 2
RESERVE = 4  # Jobs that nothing can follow get this many times the time, margin included.
SPARE_JOBS = 2
CHAIN_WITHOUT_ESTIMATE = 10
MOST_JOBS = 50  # That are queued at once, unless --chain asks for more.
NO_LIMIT = 365 * 86400
_ROUND_TO_SECONDS = 300

# Assumptions, all on the slow side.
_UNKNOWN_GPU_TFLOPS = 100
_FLOPS_OF_A_CORE = 5e9
_PASS_SECONDS = 0.05  # Launching the kernels of one micro-batch, which is all the time of a small model.
_TASK_SECONDS = 60  # One benchmark, once.
_SAVE_SECONDS, _SAVED_BYTES_A_SECOND = 2, 5e8
_SAVED_BYTES_OF_A_PARAMETER = 12


@dataclass(frozen=True)
class Sizing:
    continue_by: str
    time_limits: list[int]  # Of the jobs that `submit` queues, in seconds.
    longest_seconds: int | None  # Up to which later allocations grow. None where the user gave the time.
    extends: bool  # The last job of the chain queues a further one.


def seconds_of_work(plan: Plan, resources: Resources) -> float:
    """The steps that are left, with their validation, benchmarks and saves."""
    job, steps = plan.job, max(0, plan.job["training.steps"] - plan.start.cursor.step)
    row_seconds = job["training.seq_len"] * plan.flops_per_token / _flops_a_second(plan, resources)
    row_seconds = max(row_seconds, _PASS_SECONDS / (job["training.local_batch_size"] * plan.degrees.data))
    seconds = steps * job["training.global_batch_size"] * row_seconds

    def rounds(interval: int) -> int:
        return steps // interval + 1

    rows = sum(
        ValidationSequences(found, job["training.seq_len"], job["data.mask_eot_loss"]).count
        for found in plan.validation_sets
    )
    seconds += rounds(job["validation.freq"]) * rows * row_seconds / 3  # The forward pass is a third of a step.
    seconds += rounds(job["benchmarks.freq"] or job["validation.freq"]) * len(plan.tasks) * _TASK_SECONDS
    if not job["checkpoint.enable"]:
        return seconds
    saves, minutes = rounds(job["checkpoint.interval"]), job["checkpoint.interval_minutes"]
    if minutes:
        saves = max(saves, min(steps, int(seconds / 60 / minutes)))
    return seconds + saves * (_SAVE_SECONDS + plan.parameters * _SAVED_BYTES_OF_A_PARAMETER / _SAVED_BYTES_A_SECOND)


def _flops_a_second(plan: Plan, resources: Resources) -> float:
    """Of all ranks together."""
    if resources.gpus_per_node and plan.job["training.device"] != "cpu":
        peak = resources.partition.gpu_tflops or _UNKNOWN_GPU_TFLOPS
        return plan.ranks * peak * 1e12 * estimate.utilisation(plan)
    cores = resources.options.get("--cpus-per-task") or ""
    return (resources.nodes * int(cores) if cores.isdigit() else plan.ranks) * _FLOPS_OF_A_CORE


def size_jobs(work: float | None, resources: Resources, continue_by: str, chain: int | None) -> Sizing:
    """`work` is `seconds_of_work`, and None in a dry run that cannot see the data. `chain` is the user's own."""
    extends = continue_by == "chain" and not chain and resources.profile.jobs_can_submit
    longest = resources.seconds or NO_LIMIT
    most_jobs = chain or min(MOST_JOBS, resources.room or MOST_JOBS)
    if continue_by != "chain":
        most_jobs = 1
    if work is None:
        limits = [longest] * (chain or min(most_jobs, CHAIN_WITHOUT_ESTIMATE)) if resources.seconds else []
        return Sizing(continue_by, limits, None, extends)

    overhead = START_UP_SECONDS + resources.warning_seconds
    wanted = MARGIN * work
    limits = [longest if resources.is_time_given else min(_rounded(overhead + wanted), longest)]
    is_open_ended = extends or continue_by == "requeue"
    if not is_open_ended:
        wanted = RESERVE * (overhead + wanted) - overhead

    def add_job() -> None:
        limits.append(next_limit(limits[-1], longest))

    while len(limits) < most_jobs and _training_time(limits, overhead) < MARGIN * work:
        add_job()
    fewest_jobs = min(chain or len(limits) + SPARE_JOBS, most_jobs)
    while len(limits) < fewest_jobs or (len(limits) < most_jobs and _training_time(limits, overhead) < wanted):
        add_job()
    if not is_open_ended:  # Where the jobs are too few, the last ones grow: the first should still start soon.
        for number in reversed(range(len(limits))):
            lacking = max(0.0, wanted - _training_time(limits, overhead))
            limits[number] = min(limits[number] + _rounded(lacking), longest)
    return Sizing(continue_by, limits, None if resources.is_time_given else longest, extends)


def _training_time(limits: list[int], overhead: int) -> float:
    """A user who asks for very short jobs knows that theirs start quickly."""
    return sum(max(limit - overhead, limit / 4) for limit in limits)


def _rounded(seconds: float) -> int:
    return math.ceil(seconds / _ROUND_TO_SECONDS) * _ROUND_TO_SECONDS


def shortfall(sizing: Sizing, work: float | None) -> str | None:
    """A warning, where the options or the site's limits leave less time than the estimate."""
    allowed = sum(sizing.time_limits)
    if work is None or sizing.extends or sizing.continue_by == "requeue" or allowed >= work:
        return None
    return (
        f"The run needs about {in_words(work)}, and its {len(sizing.time_limits)} job(s) allow {in_words(allowed)}. "
        "Give more nodes, or submit it again when they have ended."
    )


def describe(sizing: Sizing, resources: Resources) -> str:
    """`resources` are those of the first job."""
    first, *later = sizing.time_limits or [0]
    if sizing.continue_by == "requeue":
        return resources.summary(None)
    if all(limit == first for limit in later):
        line = resources.summary(len(later) + 1)
    else:
        hours = resources.gpu_hours_of(sum(sizing.time_limits))
        total = f" ({in_hours(hours)} GPU hours in all)" if hours else ""
        line = f"{resources.summary()} If that is too little, it goes on in up to {len(later) + 1} jobs"
        line += f" of at most {in_words(later[-1])}{total}."
    return line + (" The last queues another if the run needs it." if sizing.extends else "")
