"""TorchTitan's `JobConfig`, filled from a resolved job."""

from __future__ import annotations

import functools

from torchtitan.config import JobConfig

from oellm.config.job import Job
from oellm.config.titan_keys import TITAN_KEYS


def build_job_config(job: Job) -> JobConfig:
    values = {name: value for name, value in job.values.items() if name in TITAN_KEYS and value is not None}
    values["checkpoint.enable"] = False  # Keeps TorchTitan's manager idle; the trainer puts ours in its place.
    values["validation.enable"] = False  # Likewise its validator.
    values["comm.save_traces_folder"] = "logs"
    values["comm.save_traces_file_prefix"] = "nccl-trace-rank-"
    values["checkpoint.async_mode"] = "disabled"
    # A plug-in may draw random numbers, and a recomputed block must draw the same.
    values["activation_checkpoint.preserve_rng_state"] = bool(job["job.plugin"])
    # A router's choices turn on small differences. The list is a copy, because TorchTitan edits it.
    values["quantize.linear.float8.filter_fqns"] = [*job["quantize.linear.float8.filter_fqns"], "router.gate"]
    config = JobConfig()
    for name, value in values.items():
        *sections, leaf = name.split(".")
        setattr(functools.reduce(getattr, sections, config), leaf, value)
    return config
