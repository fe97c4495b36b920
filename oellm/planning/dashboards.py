"""Checks of what a job asks its dashboards to show. Torch-free."""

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


def keep_wandb_offline(job: Job, cluster: str) -> None:
    """For a planned job, on a cluster whose jobs have no network. A proxy is a way out that the user has arranged."""
    has_way_out = any(os.environ.get(name) for name in ("https_proxy", "HTTPS_PROXY", "WANDB_BASE_URL"))
    if job["metrics.enable_wandb"] and job[_MODE] == "online" and not has_way_out:
        job.warn(_MODE, f'is "online", and jobs on {cluster} have no network. It logs offline, for `wandb sync`.')
        job[_MODE] = "offline"


def check_watching(job: Job, weights: Sizes) -> None:
    if job["metrics.enable_wandb"] and not job.wrote(_MODE) and _mode_of_shell() == "online":
        job[_MODE] = "online"
    if job["metrics.enable_wandb"] and not find_spec("wandb"):
        if find_spec("torchtitan"):
            raise job.error("metrics.enable_wandb", "needs the package wandb. See docs/dashboards.md.")
        job.warn("metrics.enable_wandb", "needs the package wandb where the job trains. See docs/dashboards.md.")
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
