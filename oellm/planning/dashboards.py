"""Check what a job asks TensorBoard and W&B to show, and choose the mode of W&B."""

from __future__ import annotations

import os
from importlib.util import find_spec

from oellm.config.job import Job
from oellm.config.key import show
from oellm.models.description import Sizes

_MODE = "metrics.wandb_mode"
_MODES = {"online": "online", "run": "online", "offline": "offline", "dryrun": "offline", "disabled": "disabled"}


def _mode_of_shell() -> str | None:
    return _MODES.get(os.environ.get("WANDB_MODE", "").strip().lower())


def wandb_mode(job: Job) -> str:
    """WANDB_MODE may keep a run off the network, and never puts one there against its job file."""
    asked = _mode_of_shell()
    return asked if asked in ("offline", "disabled") else job[_MODE]


def keep_wandb_offline(job: Job, cluster: str, warnings: list[str]) -> Job:
    """Return a planned job as it runs on a cluster whose jobs have no network, unless the user has set a proxy up."""
    has_proxy = any(os.environ.get(name) for name in ("https_proxy", "HTTPS_PROXY", "WANDB_BASE_URL"))
    if not job["metrics.enable_wandb"] or job[_MODE] != "online" or has_proxy:
        return job
    problem = f'is "online", and jobs on {cluster} have no network. It logs offline, for `wandb sync`.'
    warnings.append(job.about(_MODE, problem))
    return job.with_values({_MODE: "offline"})


def resolve_dashboards(job: Job, weights: Sizes, warnings: list[str]) -> Job:
    if job["metrics.enable_wandb"] and not job.wrote(_MODE) and _mode_of_shell() == "online":
        job = job.with_values({_MODE: "online"})
    warnings += _check_wandb(job)
    warnings += _check_parameter_logging(job, weights)
    return job


def _check_wandb(job: Job) -> list[str]:
    enable = "metrics.enable_wandb"
    if not job[enable] or find_spec("wandb"):
        return []
    if find_spec("torchtitan"):  # So this is the environment that trains.
        raise job.error(enable, "needs the package wandb. See docs/dashboards.md.")
    return [job.about(enable, "needs the package wandb where the job trains. See docs/dashboards.md.")]


def _check_parameter_logging(job: Job, weights: Sizes) -> list[str]:
    enabled = "parameter_logging.enabled"
    warnings = []
    if not job[enabled]:
        if not job.wrote(enabled):
            for name in job.section("parameter_logging"):
                warnings += job.unused(f"parameter_logging.{name}", f"without {enabled}")
        return warnings
    if not job["metrics.enable_tensorboard"] and not job["metrics.enable_wandb"]:
        warnings.append(job.about(enabled, "has no effect without TensorBoard or Weights & Biases."))
    for key in ("parameter_logging.include_patterns", "parameter_logging.exclude_patterns"):
        for pattern in job[key]:
            if not any(pattern in name for name in weights):
                problem = f"has {show(pattern)}, which is part of no parameter's name. Patterns are plain text."
                warnings.append(job.about(key, problem))
    return warnings
