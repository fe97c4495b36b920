"""Resolve a run's global batch and its length, which a job gives in steps or in tokens."""

from __future__ import annotations

from oellm.config.job import Job
from oellm.planning.origin.origin import Origin
from oellm.run.checkpoint_folder import Progress

GLOBAL_BATCH = "training.global_batch_size"
STEPS = "training.steps"
TOKENS = "training.tokens"
STEP_TOKENS = "lr_scheduler.step_tokens"


def tokens_per_step(job: Job) -> int:
    return job[GLOBAL_BATCH] * job["training.seq_len"]


def length_key(job: Job) -> str:
    """Return the key in which the job gives its length."""
    return TOKENS if job[TOKENS] else STEPS


def resolve_global_batch(job: Job, data_ranks: int, origin: Origin, warnings: list[str]) -> Job:
    """An unset global batch is one micro-batch on each data-parallel rank, unless training has had another so far."""
    if job[GLOBAL_BATCH] == 0:
        raise job.error(GLOBAL_BATCH, "must be -1 or at least 1, not 0.")
    local = job["training.local_batch_size"]
    smallest = local * data_ranks
    so_far = None
    if origin.checkpoint and origin.restores_optimizer:
        so_far = origin.checkpoint.settings[GLOBAL_BATCH]
    if job[GLOBAL_BATCH] == -1:
        job = job.with_values({GLOBAL_BATCH: so_far or smallest})

    batch = job[GLOBAL_BATCH]
    if batch % smallest == 0:
        return job
    problem = f"does not divide into training.local_batch_size = {local} on {data_ranks} data-parallel rank(s)"
    if job.is_inherited(GLOBAL_BATCH) and so_far is None:
        warnings.append(job.about(GLOBAL_BATCH, f"= {batch} {problem}, so this new run takes {smallest}."))
        return job.with_values({GLOBAL_BATCH: smallest})
    reason = ", as in the run so far," if batch == so_far else ""
    remedy = f"Make it a multiple of {smallest}, or change the local batch size or the number of ranks."
    raise job.error(GLOBAL_BATCH, f"= {batch}{reason} {problem}. {remedy}")


def resolve_steps(job: Job, step: int = 0, tokens: int = 0) -> Job:
    """Turn `training.tokens` into `training.steps`, for a run that has come this far. A flag beats the file."""
    if job.is_flag(STEPS) and not job.is_flag(TOKENS):
        return job.with_values({TOKENS: None})
    if job[TOKENS] is None:
        return job
    if job[GLOBAL_BATCH] < 1:
        raise job.error(TOKENS, "gives a number of steps only with training.global_batch_size. Set it.")
    steps_left = -((tokens - job[TOKENS]) // tokens_per_step(job))  # Rounded up, in whole numbers.
    steps = max(1, step + steps_left)

    wrote_both = job.wrote(STEPS) and job.origins[STEPS] == job.origins.get(TOKENS)
    # A run's config.toml lists both, and its steps are those of the batch and the checkpoint that it had then.
    if wrote_both and not job.source.lists_every_key and job[STEPS] != steps:
        raise job.error(TOKENS, f"makes {steps} steps, which is not training.steps. Keep one of them.")
    return job.with_values({STEPS: steps})


def require_steps_left(job: Job, start: Progress) -> None:
    if start.cursor.step >= job[STEPS]:
        key = length_key(job)
        problem = f"leaves nothing to train: this run starts after step {start.cursor.step}. Raise it."
        raise job.error(key, f"= {job[key]} {problem}")


def resolve_step_tokens(job: Job, start: Progress, origin: Origin) -> Job:
    """Under a token budget the schedule counts tokens, so that a change of the batch leaves the learning rate alone."""
    if job[STEP_TOKENS] is not None or job[TOKENS] is None:
        return job
    trained_steps = start.cursor.step - start.schedule_start
    if not origin.checkpoint or not trained_steps:
        return job.with_values({STEP_TOKENS: tokens_per_step(job)})

    # The schedule has counted steps so far, and can go on doing so while a step keeps its size.
    stored = origin.checkpoint.settings
    if tokens_per_step(job) == stored[GLOBAL_BATCH] * stored["training.seq_len"]:
        return job
    return job.with_values({STEP_TOKENS: round(start.tokens / trained_steps)})
