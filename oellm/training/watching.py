"""Checks of what a job asks its dashboards to show. Torch-free."""

from __future__ import annotations

from importlib.util import find_spec

from oellm.config.job import Job
from oellm.config.key import show
from oellm.models.shape import Sizes


def is_watched(job: Job, name: str) -> bool:
    include, exclude = (job[f"parameter_logging.{kind}_patterns"] for kind in ("include", "exclude"))
    return (not include or any(part in name for part in include)) and not any(part in name for part in exclude)


def check_watching(job: Job, weights: Sizes) -> None:
    if not job["metrics.enable_wandb"]:
        for name in ("wandb_mode", "wandb_project"):
            job.warn_if_changed(f"metrics.{name}", "without metrics.enable_wandb")
    elif not find_spec("wandb"):
        if find_spec("torchtitan"):
            raise job.error("metrics.enable_wandb", "needs the package wandb. See docs/evaluation.md.")
        job.warn("metrics.enable_wandb", "needs the package wandb where the job trains. See docs/evaluation.md.")
    if not job["parameter_logging.enabled"]:
        for name in job.section("parameter_logging") if not job.wrote("parameter_logging.enabled") else ():
            job.warn_if_changed(f"parameter_logging.{name}", "without parameter_logging.enabled")
        return
    if not job["metrics.enable_tensorboard"] and not job["metrics.enable_wandb"]:
        job.warn("parameter_logging.enabled", "has no effect without TensorBoard or Weights & Biases.")
    for key in ("parameter_logging.include_patterns", "parameter_logging.exclude_patterns"):
        for part in job[key]:
            if not any(part in name for name in weights):
                job.warn(key, f"has {show(part)}, which is part of no parameter's name. Patterns are plain text.")
