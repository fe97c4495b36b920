"""Running a model's blocks uncompiled, so that hooks see inside them and their compiled code stays as it is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from oellm.parallel.model import ParallelModel
from oellm.training.watching.attention_logits import largest_flex_logit, largest_sdpa_logit

_CHECKPOINTED = "_checkpoint_wrapped_module"
OnLogit = Callable[[str, Tensor], None]  # Gets a block's number, and the largest logit of one attention in it.


def blocks_of(model: ParallelModel) -> dict[str, nn.Module]:
    """This rank's blocks by their number, each with all its wrappers."""
    return {number: block for part in model.parts for number, block in part.layers.items()}


@contextlib.contextmanager
def uncompiled_blocks(model: ParallelModel, on_logit: OnLogit) -> Iterator[None]:
    """The context for such forward passes. What lies outside the blocks, such as making masks, stays compiled."""
    entered: list[contextlib.ExitStack] = []

    def enter(number: str, *_: object) -> None:
        stack = contextlib.ExitStack()
        if not entered:  # Only the outermost of a block's wrappers switches the compiler off.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_WatchedAttention(functools.partial(on_logit, number)))
        entered.append(stack)

    with contextlib.ExitStack() as hooks:
        for number, block in blocks_of(model).items():
            # In the backward pass, activation checkpointing calls what it wraps once more.
            recomputed = [inner for name, inner in block.named_modules() if name.endswith(_CHECKPOINTED)]
            for module in (block, *recomputed):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, number)))
                hooks.enter_context(module.register_forward_hook(lambda *_: entered.pop().close(), always_call=True))
        yield


class _WatchedAttention(TorchFunctionMode):
    """Sees each call of an attention kernel, also one that a plug-in's layer makes by itself."""

    def __init__(self, on_logit: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._on_logit = on_logit

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        wants_logits = not torch.is_grad_enabled()  # Activation checkpointing must find the same operations again.
        if "block_mask" in options:  # FlexAttention, from `attend`.
            if wants_logits:
                self._on_logit(largest_flex_logit(*arguments, **options))
            with torch.compiler.set_stance("default"):  # Uncompiled, it would hold all logits.
                return function(*arguments, **options)
        if function is functional.scaled_dot_product_attention and wants_logits:
            self._on_logit(largest_sdpa_logit(*arguments, **options))
        return function(*arguments, **options)
