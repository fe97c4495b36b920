"""Settings that contradict each other, or that others leave without effect."""

from __future__ import annotations

import re

from oellm.config.job import Job
from oellm.config.key import show
from oellm.config.schema import FLOAT8
from oellm.config.unused_keys import check_switches
from oellm.models.shape import Shape


def check_options(job: Job, shape: Shape) -> None:
    for component in set(job["compile.components"]) - {"model", "loss"}:
        raise job.error("compile.components", f"may hold model and loss, not {show(component)}.")
    option = job["activation_checkpoint.selective_ac_option"]
    if option not in (None, "op") and not re.fullmatch("[1-9][0-9]{0,8}", option):
        raise job.error(
            "activation_checkpoint.selective_ac_option", f'must be "op" or a count such as "2", not {show(option)}.'
        )
    if min(job["checkpoint.extra_steps"], default=1) < 1:
        raise job.error("checkpoint.extra_steps", "must hold steps from 1.")
    if job["checkpoint.async_mode"] == "async_with_pinned_mem":
        job.warn("checkpoint.async_mode", 'is read as "async": the copy goes to ordinary memory.')
        job["checkpoint.async_mode"] = "async"
    if job["training.device"] == "cuda" and shape.attn_mask_type == "block_causal" and shape.head_dim < 16:
        raise job.error("model.head_dim", f"= {shape.head_dim} is too small for FlexAttention, which needs 16.")
    if job["model.moe_use_grouped_mm"] and shape.moe_enabled and (shape.dim % 8 or shape.moe_inter_dim % 8):
        raise job.error("model.moe_use_grouped_mm", "needs multiples of 8 for model.dim and model.moe_inter_dim.")
    _check_float8(job)
    job.warnings += check_switches(job)


def _check_float8(job: Job) -> None:
    if not job["model.converters"]:
        return
    if job["model.converters"] != [FLOAT8]:
        raise job.error("model.converters", f'may hold only "{FLOAT8}", not {show(job["model.converters"])}.')
    keys = job.section(FLOAT8)
    if keys["emulate"] and job["compile.enable"] and "model" in job["compile.components"]:
        raise job.error(f"{FLOAT8}.emulate", "needs compile.enable = false.")
    if job["training.device"] == "cpu" and not keys["emulate"]:
        raise job.error("model.converters", f"needs a GPU with float8 (Ada, Hopper or later), or {FLOAT8}.emulate.")
    for key in ("enable_fsdp_float8_all_gather", "emulate"):
        if keys[key] and keys["recipe_name"]:
            raise job.error(f"{FLOAT8}.{key}", "works only without recipe_name. Remove one of them.")
