"""Where a job that was written for Titan-OELLM knowingly runs otherwise here. docs/titan-oellm.md has the list."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from oellm.config.foreign import QWEN3_DEFAULTS
from oellm.config.job import Job
from oellm.config.key import show
from oellm.models.flavors import flavor_shape
from oellm.models.shape import Shape

_VOCABULARY, _MIN_DOC_LEN = 50432, 10  # Its defaults.


def warn_of_other_shape(job: Job, shape: Shape) -> None:
    """A warning, where the rest are notes of `check`: the size of the model decides what a job costs."""
    flavor = job["model.flavor"]
    if job.wrote("job.config_file"):  # A resolved dump lists every key that shaped its run, so that shape is built.
        declared = flavor_shape(shape.name, flavor, vocab_size=shape.vocab_size)
        listed = {
            name: default
            for name, default in _changes(declared, QWEN3_DEFAULTS).items()
            if job.wrote(f"model.{name}") and not job.is_flag(f"model.{name}") and getattr(shape, name) == default
        }
        if listed:
            job.warn(
                "model.flavor",
                f"= {show(flavor)} declares {declared.parameters:,} parameters. This dump builds {shape.parameters:,}, "
                f"because it lists Titan-OELLM's defaults: {_as_keys(listed)}. Remove them for the flavor's own shape.",
            )
        return
    defaults = {"vocab_size": _VOCABULARY, **(QWEN3_DEFAULTS if shape.name == "qwen3_custom" else {})}
    if shape.name == "gpt_plus" and not job.wrote("model.tie_embedding"):
        defaults["enable_weight_tying"] = False
    if theirs := _changes(shape, {name: value for name, value in defaults.items() if not job.wrote(f"model.{name}")}):
        job.warn(
            "model.flavor",
            f"= {show(flavor)} has {shape.parameters:,} parameters here. Titan-OELLM lays its defaults over a flavor, "
            f"and builds {replace(shape, **theirs).parameters:,}. For that shape, add to [model]: {_as_keys(theirs)}.",
        )


def _changes(shape: Shape, values: dict[str, Any]) -> dict[str, Any]:
    """Those of `values` that make another model of `shape`."""
    idle = "hidden_dim" if values.get("moe_enabled", shape.moe_enabled) else "moe_inter_dim"
    return {name: value for name, value in values.items() if name != idle and getattr(shape, name) != value}


def _as_keys(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {show(value)}" for name, value in values.items())


def differences(job: Job) -> list[str]:
    """Those that concern this job, once it is planned."""
    if not job.is_titan_oellms:
        return []
    cases = (
        (True, "flavor shapes: only the keys that you write change a flavor, and no defaults do"),
        (True, "data order: the same seed gives other batches, so losses agree in trend and not step by step"),
        (job["data.eos_id"] is not None, "EOS: a document that ends in one gets no second"),
        (
            not job.wrote("data.min_doc_len"),
            f"short documents: all are kept, unless you set data.min_doc_len = {_MIN_DOC_LEN}",
        ),
        (
            job["model.attn_mask_type"] == "block_causal" and job["model.name"] == "qwen3_custom",
            "document masks: model.attn_mask_type takes effect",
        ),
        (job["model.attn_gate_type"] != "none", "attention gate: model.attn_gate_type takes effect"),
        (
            job["model.moe_enabled"] and not job["model.moe_bias_rate"],
            "experts: a loss balances them, unless you set model.moe_bias_rate = 0.001",
        ),
        (
            job["validation.enable"],
            "validation: every round scores the same documents, and the loss is the mean over tokens, not over batches",
        ),
        (job["validation.data_source"] == "split", "held-out documents: they are other ones"),
        (
            True,
            "benchmarks: the protocols are lm-evaluation-harness's (words, not tokens), so the scores do not compare",
        ),
        (not job.wrote("checkpoint.enable") and job["checkpoint.enable"], "checkpoints: they are on by default"),
    )
    return [difference for applies, difference in cases if applies]
