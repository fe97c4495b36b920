"""`data.skip_batches`: ranges of batches that a run leaves out, as after a divergence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from oellm.config.job import Job
from oellm.planning.origin.origin import Origin

SKIP_BATCHES = "data.skip_batches"


def skipped_ranges(settings: Mapping[str, Any]) -> list[range]:
    """The steps whose batches are left out, from a job's values or from stored settings."""
    numbers = settings.get(SKIP_BATCHES, [])
    return [range(first, last + 1) for first, last in zip(numbers[::2], numbers[1::2])]


def check_skipped_ranges(job: Job, start_step: int, origin: Origin) -> list[str]:
    """Refuse a range that is malformed or comes too late, and return the warnings."""
    numbers = job[SKIP_BATCHES]
    ranges = skipped_ranges(job.values)
    if len(numbers) % 2 or any(steps.start < 1 or not steps for steps in ranges):
        problem = f"is {numbers}. Give each range as its first and its last step, from 1 on, as in [501, 650]."
        raise job.error(SKIP_BATCHES, problem)

    done = skipped_ranges(origin.checkpoint.settings) if origin.checkpoint and origin.restores_optimizer else []
    warnings = []
    for steps in ranges:
        if steps.start <= start_step and steps not in done:
            problem = f"begins at step {steps.start}, and the run is past it, at step {start_step}."
            raise job.error(SKIP_BATCHES, f"{problem} Branch from an earlier checkpoint.")
        if steps.start > job["training.steps"]:
            warnings.append(job.about(SKIP_BATCHES, f"has no effect from step {steps.start} on, after the run's end."))
    return warnings
