"""Whether several blocks are compiled as one. That cuts the CPU's overhead in each pass, and lengthens compiling."""

from __future__ import annotations

from oellm.models.shape import DENSE, FULL, SLIDING
from oellm.planning.data.position import is_replay
from oellm.planning.estimate import MODE, uses_fsdp
from oellm.planning.plan import Plan

GROUP_BLOCKS = "compile.group_blocks"
GROUP_SIZES = (6, 5, 4, 3, 2)
# What a device computes in about 2 ms. A block with more work than that hides the host's time.
SMALL_BLOCK_FLOPS = {"cuda": 1e12, "cpu": 2e8}


def should_group_blocks(plan: Plan) -> bool:
    """The default of `compile.group_blocks`. Groups round differently, so a run that has begun never gets them anew."""
    if plan.origin.checkpoint or is_replay() or _obstacle(plan):
        return False
    tokens = plan.job["training.local_batch_size"] * plan.job["training.seq_len"]
    return tokens * plan.flops_per_token / plan.shape.n_layers < SMALL_BLOCK_FLOPS[plan.job["training.device"]]


def blocks_at_once(plan: Plan) -> int:
    if plan.job[GROUP_BLOCKS] and not _obstacle(plan):
        return _group_size(plan)
    return 1


def check_grouping(plan: Plan) -> list[str]:
    """The warning for a job that asks for groups in vain."""
    obstacle = _obstacle(plan)
    if plan.job[GROUP_BLOCKS] and plan.job["compile.enable"] and obstacle:
        return [plan.job.about(GROUP_BLOCKS, f"has no effect {obstacle}.")]
    return []


def _group_size(plan: Plan) -> int:
    """A shorter last group would be compiled once more."""
    return next((size for size in GROUP_SIZES if plan.shape.n_layers % size == 0), 1)


def _obstacle(plan: Plan) -> str | None:
    job = plan.job
    shape = plan.shape
    if not job["compile.enable"] or "model" not in job["compile.components"]:
        return "while the model is not compiled"
    if uses_fsdp(plan) or job[MODE] != "none":
        return "under FSDP or activation checkpointing, which wrap each block"
    if plan.plugin:
        return "with a plug-in"
    # Each order of unlike blocks within a group would be compiled by itself.
    kinds = set(zip(shape.token_mixers, shape.mlps, shape.has_rope))
    if kinds not in ({(FULL, DENSE, True)}, {(SLIDING, DENSE, True)}):
        return "unless all blocks are alike, with attention, RoPE and a dense MLP"
    if _group_size(plan) == 1:
        return f"on {shape.n_layers} layers, which make no equal groups of 2 to 6"
    return None
