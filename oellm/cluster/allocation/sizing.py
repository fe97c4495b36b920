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
MARGIN = 2  # The jobs get this many times the estimated work.
RESERVE = 4  # Jobs that nothing can follow get this many times the time, margin included.
SPARE_JOBS = 2
CHAIN_WITHOUT_ESTIMATE = 10
MOST_JOBS = 50  # That are queued at once, unless --chain asks for more.
NO_LIMIT = 365 * 86400
_ROUND_TO_SECONDS = 300

# Assumptions, all on the slow side.
_UNKNOWN_GPU_TFLOPS = 100
_FLOPS_OF_A_CORE = 5e9
_MICRO_BATCH_SECONDS = 0.05  # Launching the kernels of one micro-batch, which is all the time of a small model.
_TASK_SECONDS = 60  # One benchmark, once.
_SAVE_SECONDS = 2
_SAVED_BYTES_A_SECOND = 5e8
_SAVED_BYTES_OF_A_PARAMETER = 12


@dataclass(frozen=True)
class Sizing:
    continue_by: str
    time_limits: list[int]  # Of the jobs that `submit` queues, in seconds.
    longest_seconds: int | None  # Up to which later allocations grow. None where the user gave the time.
    extends: bool  # The last job of the chain queues a further one.


def seconds_of_work(plan: Plan, resources: Resources) -> float:
    """Estimate the time of the steps that are left, with their validation, benchmarks and saves."""
    job = plan.job
    steps = max(0, job["training.steps"] - plan.start.cursor.step)
    sequence_seconds = job["training.seq_len"] * plan.flops_per_token / _flops_a_second(plan, resources)
    sequence_seconds = max(
        sequence_seconds, _MICRO_BATCH_SECONDS / (job["training.local_batch_size"] * plan.degrees.data)
    )
    seconds = steps * job["training.global_batch_size"] * sequence_seconds

    def times_due(interval: int) -> int:
        return steps // interval + 1

    sequences = sum(
        ValidationSequences(found, job["training.seq_len"], job["data.mask_eot_loss"]).count
        for found in plan.validation_sets
    )
    seconds += times_due(job["validation.freq"]) * sequences * sequence_seconds / 3  # Forward only.
    seconds += times_due(job["benchmarks.freq"] or job["validation.freq"]) * len(plan.tasks) * _TASK_SECONDS
    if not job["checkpoint.enable"]:
        return seconds
    saves = times_due(job["checkpoint.interval"])
    if minutes := job["checkpoint.interval_minutes"]:
        saves = max(saves, min(steps, int(seconds / 60 / minutes)))
    return seconds + saves * (_SAVE_SECONDS + plan.parameters * _SAVED_BYTES_OF_A_PARAMETER / _SAVED_BYTES_A_SECOND)


def _flops_a_second(plan: Plan, resources: Resources) -> float:
    """Estimate the speed of all ranks together."""
    if resources.gpus_per_node and plan.job["training.device"] != "cpu":
        peak = resources.partition.gpu_tflops or _UNKNOWN_GPU_TFLOPS
        return plan.ranks * peak * 1e12 * estimate.utilisation(plan)
    cores = resources.options.get("--cpus-per-task") or ""
    if cores.isdigit():
        return resources.nodes * int(cores) * _FLOPS_OF_A_CORE
    return plan.ranks * _FLOPS_OF_A_CORE


def size_jobs(work: float | None, resources: Resources, continue_by: str, chain: int | None) -> Sizing:
    """Choose the jobs' time limits.

    `work` is `seconds_of_work`, or None in a dry run that cannot see the data. `chain` is the user's number of jobs.
    """
    extends = continue_by == "chain" and not chain and resources.profile.jobs_can_submit
    longest = resources.seconds or NO_LIMIT
    most_jobs = 1
    if continue_by == "chain":
        most_jobs = chain or min(MOST_JOBS, resources.room or MOST_JOBS)
    if work is None and not resources.seconds:
        return Sizing(continue_by, [], None, extends)
    if work is None:
        return Sizing(continue_by, [longest] * (chain or min(most_jobs, CHAIN_WITHOUT_ESTIMATE)), None, extends)

    overhead = START_UP_SECONDS + resources.warning_seconds
    wanted = MARGIN * work
    limits = [longest]
    if not resources.is_time_given:
        limits = [min(_rounded(overhead + wanted), longest)]

    def add_jobs_for(seconds: float) -> None:
        while len(limits) < most_jobs and _training_time(limits, overhead) < seconds:
            limits.append(next_limit(limits[-1], longest))

    add_jobs_for(wanted)
    with_spares = min(chain or len(limits) + SPARE_JOBS, most_jobs)
    while len(limits) < with_spares:
        limits.append(next_limit(limits[-1], longest))

    is_open_ended = extends or continue_by == "requeue"
    if not is_open_ended:
        wanted = RESERVE * (overhead + wanted) - overhead
        add_jobs_for(wanted)
        # Where the jobs are too few, the last ones grow: the first should still start soon.
        for number in reversed(range(len(limits))):
            lacking = max(0.0, wanted - _training_time(limits, overhead))
            limits[number] = min(limits[number] + _rounded(lacking), longest)
    return Sizing(continue_by, limits, None if resources.is_time_given else longest, extends)


def _training_time(limits: list[int], overhead: int) -> float:
    """Give the time left for training. It is at least a quarter of each job: very short jobs must start quickly."""
    return sum(max(limit - overhead, limit / 4) for limit in limits)


def _rounded(seconds: float) -> int:
    return math.ceil(seconds / _ROUND_TO_SECONDS) * _ROUND_TO_SECONDS


def shortfall(sizing: Sizing, work: float | None) -> str | None:
    """Give a warning where the options or the site's limits leave less time than the estimate."""
    allowed = sum(sizing.time_limits)
    if work is None or sizing.extends or sizing.continue_by == "requeue" or allowed >= work:
        return None
    return (
        f"The run needs about {in_words(work)}, and its {len(sizing.time_limits)} job(s) allow {in_words(allowed)}. "
        "Give more nodes, or submit it again when they have ended."
    )


def describe(sizing: Sizing, resources: Resources) -> str:
    """Describe a run's jobs to the user. `resources` are those of the first job."""
    first, *later = sizing.time_limits or [0]
    if sizing.continue_by == "requeue":
        return resources.summary(None)
    if all(limit == first for limit in later):
        line = resources.summary(len(later) + 1)
    else:
        hours = resources.gpu_hours_of(sum(sizing.time_limits))
        total = f" ({in_hours(hours)} GPU hours in all)" if hours else ""
        line = f"{resources.summary()} If that is too little, it continues in up to {len(later) + 1} jobs"
        line += f" of at most {in_words(later[-1])}{total}."
    if sizing.extends:
        line += " The last queues another if the run needs it."
    return line
