"""How long a run is, and where each of its steps lies in the schedule. Torch-free."""

from __future__ import annotations

import math
from dataclasses import dataclass

from oellm.config.job import Job
from oellm.optim.schedule import Schedule, build_schedule
from oellm.run.checkpoint_folder import Progress, Saved

STEPS, TOKENS, STEP_TOKENS = "training.steps", "training.tokens", "lr_scheduler.step_tokens"


@dataclass(frozen=True)
class Rates:
    """The schedule, laid over the steps of one allocation."""

    schedule: Schedule
    start_step: int  # The allocation begins after it,
    start_position: float  # and by then this many steps of the schedule are over.
    pace: float  # Steps of the schedule for each update. It is 1 unless the batch has changed under a token budget.

    def rate_of_step(self, step: int) -> float:
        position = self.start_position + (step - self.start_step) * self.pace
        return self.schedule.rate(max(position - 1, 0))

    @property
    def schedule_steps(self) -> int:
        return sum(phase.steps for phase in self.schedule.phases)

    def last_step_before(self, phase_name: str) -> int | None:
        position = 0
        for phase in self.schedule.phases:
            if phase.name == phase_name:
                return self.start_step + math.floor((position - self.start_position) / self.pace)
            position += phase.steps
        return None


def tokens_per_step(job: Job) -> int:
    return job["training.global_batch_size"] * job["training.seq_len"]


def settle_steps(job: Job, step: int = 0, tokens: int = 0) -> None:
    """Turn `training.tokens` into `training.steps`, for a run that has come this far. A flag beats the file."""
    if job.is_flag(STEPS) and not job.is_flag(TOKENS):
        job[TOKENS] = None
    if job[TOKENS] is None:
        return
    if job["training.global_batch_size"] < 1:
        raise job.error(TOKENS, "gives a number of steps only with training.global_batch_size. Set it.")
    steps = max(1, step - (tokens - job[TOKENS]) // tokens_per_step(job))
    # A resolved job lists both, and its steps are those of the batch and the checkpoint that it had then.
    are_rivals = job.wrote(STEPS) and job.origins[STEPS] == job.origins.get(TOKENS) and not job.is_resolved
    if are_rivals and job[STEPS] != steps:
        raise job.error(TOKENS, f"makes {steps} steps, which is not training.steps. Keep one of them.")
    job[STEPS] = steps


def settle_step_tokens(job: Job, start: Progress, continued: Saved | None) -> None:
    """Under a token budget the schedule counts tokens, so that a change of the batch does not move the rate."""
    if job[STEP_TOKENS] is not None or job[TOKENS] is None:
        return
    trained_steps = start.cursor.step - start.schedule_start
    if not continued or not trained_steps:
        job[STEP_TOKENS] = tokens_per_step(job)
    elif (
        tokens_per_step(job)
        != continued.settings["training.global_batch_size"] * continued.settings["training.seq_len"]
    ):
        job[STEP_TOKENS] = round(start.tokens / trained_steps)  # The schedule has counted steps so far.


def build_rates(job: Job, start: Progress) -> Rates:
    """For a job whose length is settled."""
    step, step_tokens = start.cursor.step, job[STEP_TOKENS]
    if step_tokens is None:
        return Rates(build_schedule(job, start.schedule_start), step, step - start.schedule_start, 1)
    tokens_at_end = start.tokens + (job[STEPS] - step) * tokens_per_step(job)
    schedule_steps = round(tokens_at_end / step_tokens)
    schedule = build_schedule(job, job[STEPS] - schedule_steps)
    return Rates(schedule, step, start.tokens / step_tokens, tokens_per_step(job) / step_tokens)
