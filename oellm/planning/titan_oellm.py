"""Where a job of Titan-OELLM or of TorchTitan knowingly runs otherwise here. docs/titan-oellm.md has the list."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from oellm.config.flavors import flavor_shape
from oellm.config.job import Job
from oellm.config.key import show
from oellm.config.translation import as_keys
from oellm.config.wired import QWEN3_DEFAULTS, is_dump
from oellm.models import torch_free
from oellm.models.shape import Shape

_READ_FOR_QWEN3_ONLY = ("model.head_dim", "model.hidden_dim", "model.norm_eps", "model.rope_theta", "model.depth_init")


def warn_of_other_shape(job: Job, shape: Shape) -> None:
    """A warning, where the rest are notes of `check`: the size of the model decides what a job costs."""
    if job.is_stock:
        return
    if is_dump(job):
        _warn_of_dumped_shape(job, shape)
        return
    defaults = QWEN3_DEFAULTS if shape.name == "qwen3_custom" else {"enable_weight_tying": False}
    theirs = _changes(shape, {name: value for name, value in defaults.items() if not job.wrote(f"model.{name}")})
    if theirs:
        job.warn(
            "model.flavor",
            f"= {show(job['model.flavor'])} has {_size(shape):,} parameters here. Titan-OELLM lays its defaults "
            f"over a flavor, and builds {_size(replace(shape, **theirs)):,}. "
            f"For that shape, add to [model]: {as_keys(theirs)}.",
        )


def _warn_of_dumped_shape(job: Job, shape: Shape) -> None:
    """A dump lists every key that shaped its run, so that shape is built."""
    flavor = job["model.flavor"]
    declared = flavor_shape(shape.name, flavor, vocab_size=shape.vocab_size)
    if shape.moe_enabled:  # Experts leave the width of the MLP idle.
        declared = replace(declared, hidden_dim=shape.hidden_dim)
    listed = {
        name: default
        for name, default in _changes(declared, QWEN3_DEFAULTS).items()
        if job.wrote(f"model.{name}") and not job.is_flag(f"model.{name}") and getattr(shape, name) == default
    }
    if listed:
        job.warn(
            "model.flavor",
            f"= {show(flavor)} declares {_size(declared):,} parameters. This dump builds {_size(shape):,}, "
            f"because it lists Titan-OELLM's defaults: {as_keys(listed)}. Remove them for the flavor's own shape.",
        )


def _size(shape: Shape) -> int:
    return torch_free.describe(shape).parameter_count


def _changes(shape: Shape, values: dict[str, Any]) -> dict[str, Any]:
    """Those of `values` that make another model of `shape`."""
    idle = "hidden_dim" if values.get("moe_enabled", shape.moe_enabled) else "moe_inter_dim"
    return {name: value for name, value in values.items() if name != idle and getattr(shape, name) != value}


def differences(job: Job) -> list[str]:
    """Those that concern this job, once it is planned."""
    if not job.is_titan_oellms and not job.is_stock:
        return []
    lines = [*job.differences, "data order: the batches are others, so losses agree in trend and not step by step"]
    lines += _from_torchtitan(job) if job.is_stock else _from_titan_oellm(job)
    if not job.wrote("checkpoint.enable") and job["checkpoint.enable"]:
        lines.append("checkpoints: they are on by default")
    return lines


def _from_torchtitan(job: Job) -> list[str]:
    lines = ["BOS: a document starts with one only if `oellm tokenize` gave it one"]
    if job["model.moe_bias_rate"] and not job.wrote("model.moe_bias_rate"):
        lines.append("experts: the bias that TorchTitan declares for Qwen3, and never moves, balances them")
    if job["validation.enable"]:
        lines.append("validation: it has training.seq_len, and the loss is the mean over tokens, not over batches")
    return lines


def _from_titan_oellm(job: Job) -> list[str]:
    is_gpt_plus = job["model.name"] == "gpt_plus"
    lines = []
    if not is_dump(job):
        lines.append("flavor shapes: only the keys that you write change a flavor, and no defaults do")
    if is_gpt_plus and (written := [key for key in _READ_FOR_QWEN3_ONLY if job.wrote(key)]):
        lines.append(f"{', '.join(written)}: gpt_plus takes them too")
    if is_gpt_plus and job["model.enable_weight_tying"]:
        lines.append("tied embedding: it starts with a spread of 0.02, not of 1")
    if job["data.eos_id"] is not None:
        lines.append("EOS: a document that ends in one gets no second")
    if job["model.attn_mask_type"] == "block_causal" and not is_gpt_plus:
        lines.append("document masks: model.attn_mask_type takes effect")
    if job["model.attn_gate_type"] != "none":
        lines.append("attention gate: model.attn_gate_type takes effect")
    if job["validation.enable"]:
        lines.append(
            "validation: every round scores the same documents, and the loss is the mean over tokens, not over batches"
        )
    if job["validation.datasets"]:
        lines.append("validation sets: each of validation.datasets is scored")
    if job["validation.steps"] != -1 and job["validation.max_eval_samples"] != -1:
        lines.append("validation.steps: it counts beside validation.max_eval_samples too")
    if job["validation.data_source"] == "split":
        lines.append("held-out documents: they are other ones")
    lines.append("benchmarks: the protocols are lm-evaluation-harness's (words, not tokens), so scores do not compare")
    return lines
