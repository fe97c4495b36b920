"""What a user must be told of a job that was written for Titan-OELLM or TorchTitan."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from oellm.config.flavors import flavor_shape
from oellm.config.foreign.titan_oellm import QWEN3_DEFAULTS
from oellm.config.job import Job
from oellm.config.key import show, show_keys
from oellm.models import torch_free
from oellm.models.shape import Shape


def differences(job: Job) -> list[str]:
    """A line that leads to the manual's list of what the job's own project did otherwise."""
    if not job.source.is_foreign:
        return []
    section = "stock-torchtitan" if job.source.has_stock_model else "where-we-differ"
    return [f"from {job.source.project.value} in the data order and more: see docs/titan-oellm.md#{section}"]


def warn_of_other_shape(job: Job, shape: Shape) -> list[str]:
    """Titan-OELLM overrides a flavor with its defaults. That deserves a warning, since it decides what a job costs."""
    if not job.source.is_titan_oellm or job.source.has_stock_model:
        return []
    if job.source.is_dump:
        return _warn_of_dumped_shape(job, shape)
    defaults = QWEN3_DEFAULTS if shape.name == "qwen3_custom" else {"enable_weight_tying": False}
    theirs = _changes(shape, {name: value for name, value in defaults.items() if not job.wrote(f"model.{name}")})
    if not theirs:
        return []
    problem = (
        f"= {show(job['model.flavor'])} has {_size(shape):,} parameters here. Titan-OELLM lays its defaults "
        f"over a flavor, and builds {_size(replace(shape, **theirs)):,}. "
        f"For that shape, add to [model]: {show_keys(theirs)}."
    )
    return [job.about("model.flavor", problem)]


def _warn_of_dumped_shape(job: Job, shape: Shape) -> list[str]:
    """A dump lists every key that shaped its run, so that shape is built."""
    flavor = job["model.flavor"]
    declared = flavor_shape(shape.name, flavor, vocab_size=shape.vocab_size)
    if shape.moe_enabled:  # The width of the MLP does not count beside experts.
        declared = replace(declared, hidden_dim=shape.hidden_dim)
    listed = {}
    for name, default in _changes(declared, QWEN3_DEFAULTS).items():
        is_in_the_dump = job.wrote(f"model.{name}") and not job.is_flag(f"model.{name}")
        if is_in_the_dump and getattr(shape, name) == default:
            listed[name] = default
    if not listed:
        return []
    problem = (
        f"= {show(flavor)} declares {_size(declared):,} parameters. This dump builds {_size(shape):,}, "
        f"because it lists Titan-OELLM's defaults: {show_keys(listed)}. Remove them for the flavor's own shape."
    )
    return [job.about("model.flavor", problem)]


def _size(shape: Shape) -> int:
    return torch_free.describe(shape).parameter_count


def _changes(shape: Shape, values: dict[str, Any]) -> dict[str, Any]:
    """Those of `values` that make another model of `shape`."""
    has_experts = values.get("moe_enabled", shape.moe_enabled)
    unused = "hidden_dim" if has_experts else "moe_inter_dim"
    return {name: value for name, value in values.items() if name != unused and getattr(shape, name) != value}
