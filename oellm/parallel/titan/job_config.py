"""TorchTitan's `JobConfig`, which is how its functions take their settings."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torchtitan.config import JobConfig

from oellm.config.titan_keys import TITAN_KEYS


def build_job_config(settings: Mapping[str, Any]) -> JobConfig:
    """`settings` are a resolved job's values, by dotted name."""
    values = {name: value for name, value in settings.items() if name in TITAN_KEYS and value is not None}
    values["comm.save_traces_folder"] = "logs"
    values["comm.save_traces_file_prefix"] = "nccl-trace-rank-"
    # A plug-in may draw random numbers, and a checkpointed block must draw the same when it runs again.
    values["activation_checkpoint.preserve_rng_state"] = bool(settings["job.plugin"])
    # A router's choices turn on small differences. The list is a copy, because TorchTitan edits it.
    values["quantize.linear.float8.filter_fqns"] = [*settings["quantize.linear.float8.filter_fqns"], "router.gate"]
    config = JobConfig()
    for name, value in values.items():
        *sections, leaf = name.split(".")
        setattr(functools.reduce(getattr, sections, config), leaf, value)
    return config
