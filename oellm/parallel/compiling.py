"""Compiling a model by blocks or groups of blocks: they share one graph, and FSDP's hooks stay outside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import config as dynamo
from torch._functorch import config as partitioner

from oellm.models.block import Block
from oellm.models.context import Context
from oellm.models.decoder import Decoder, run_in_turn
from oellm.models.layer import MLP

# By its own limits Inductor stores the rotation's gradient in float32, and the norm's kernel reads it back.
_INLINE_MORE = {"realize_reads_threshold": 16, "realize_opcount_threshold": 200, "realize_acc_reads_threshold": 32}


@dataclass(frozen=True)
class CompilerSettings:
    """The keys of `[compile]`."""

    enable: bool
    components: Sequence[str]
    backend: str
    blocks_at_once: int = 1  # Above 1, the blocks must be alike, and have no wrappers.


def apply_compile(model: Decoder, settings: CompilerSettings, device: torch.device) -> None:
    if not settings.enable:
        return
    options: dict[str, Any] = {"backend": settings.backend, "fullgraph": True}
    if settings.backend == "inductor" and device.type == "cuda":
        options["options"] = _INLINE_MORE

    if "model" in settings.components:
        # Each kind of block has its own graphs for training and for validation, and torch fails at 8 in all.
        dynamo.recompile_limit = max(dynamo.recompile_limit, 8 * len(model.layers))
        # The backward pass makes norms, rotations and activations again from the results of the matmuls.
        # That spares over a third of what a block would keep, for 2% of its time.
        partitioner.ban_recompute_materialized_backward = False
        partitioner.ban_recompute_used_far_apart = False
        partitioner.ban_recompute_long_fusible_chains = False
        if settings.blocks_at_once > 1 and all(type(block) is Block for block in model.layers.values()):
            _compile_groups(model, settings.blocks_at_once, options)
        else:
            _compile_children(model.layers, options)
    if "loss" in settings.components and model.output is not None:
        loss: Any = model.output.loss_function
        compiled = torch.compile(loss.exponentiate, dynamic=False, **options)
        model.output.loss_function = replace(loss, exponentiate=compiled)


def _compile_groups(model: Decoder, size: int, options: dict[str, Any]) -> None:
    """Entering compiled code costs the host about as much as launching a block's kernels. Groups enter less often."""
    compiled = torch.compile(run_in_turn, **options)

    def run_group(hidden: Tensor, group: Sequence[tuple[nn.Module, Context]]) -> Tensor:
        if any(block._forward_pre_hooks for block, _ in group):  # A pass for figures or a trace needs its hooks.
            return run_in_turn(hidden, group)
        return compiled(hidden, group)

    model.group_size = size
    model.run_group = run_group


def _compile_children(parent: nn.Module, options: dict[str, Any]) -> None:
    """Compile each child whole, or else the parts of it that lie around a module with `compiles = False`."""
    for name, child in list(parent.named_children()):
        eager_modules = [module for module in child.modules() if not getattr(module, "compiles", True)]
        if eager_modules == [child]:
            continue
        if eager_modules:
            _compile_children(child, options)
        elif isinstance(child, MLP):
            child.compile(**options)  # In place, because its block asks for its class.
        else:
            parent.register_module(name, torch.compile(child, **options))  # type: ignore[arg-type]
