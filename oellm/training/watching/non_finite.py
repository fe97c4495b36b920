"""Tracing a loss or a gradient that is not finite to its first tensor, by running the step's batch once more."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from oellm.data.loading.loader import Batch
from oellm.parallel.collectives import from_every_rank, to_device
from oellm.parallel.model import ParallelModel
from oellm.parallel.shards import local, plain_name
from oellm.run.heartbeat import beat
from oellm.training.watching.layer_figures import PassSettings, layer_of
from oellm.training.watching.uncompiled import uncompiled_blocks

_WEIGHT, _FORWARD, _BACKWARD, _WEIGHTS_GRADIENT = range(4)  # Each can be the cause of those after it.


class _Finding(NamedTuple):
    """A tensor that is not finite. Findings sort from cause to effect, also those of different ranks."""

    phase: int
    depth: int  # The blocks that its pass has come through.
    looked_at: int  # The tensors that its rank looked at before.
    words: str


def first_non_finite(
    model: ParallelModel, weights: Mapping[str, Tensor], batch: Batch, settings: PassSettings
) -> str | None:
    """The tensor in words, or None if all is finite this time. All ranks call this, and lose their gradients."""
    tracer = _Tracer(blocks=len(model.declared))
    for name, weight in weights.items():
        tracer.look(_WEIGHT, name, f"the weight {name}", weight)
    with contextlib.ExitStack() as hooks:
        for name, module in _modules(model).items():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(tracer.on_input, name)))
            hooks.enter_context(module.register_forward_hook(functools.partial(tracer.on_output, name)))
        _run_again(model, batch, settings)
    for name, weight in reversed(list(weights.items())):
        if weight.grad is not None:  # Its norm may overflow where no value does.
            tracer.look(_WEIGHTS_GRADIENT, name, f"the gradient of the weight {name}", local(weight.grad).norm())

    findings = [_Finding(*found) for found in from_every_rank(tracer.first) if found]
    return min(findings).words if findings else None


def _modules(model: ParallelModel) -> dict[str, nn.Module]:
    """This rank's modules by their plain names. Of a module and its wrappers, the innermost stands for all."""
    modules = {}
    for part in model.parts:
        for name, module in part.named_modules():
            if name and not isinstance(module, nn.Identity):
                modules[plain_name(f"{name}.").removesuffix(".")] = module
    return modules


def _run_again(model: ParallelModel, batch: Batch, settings: PassSettings) -> None:
    """Uncompiled blocks need more memory, so they get as few sequences at once as possible."""
    size = settings.sequences
    with model.weights.accumulating(), uncompiled_blocks(model, on_logit=lambda *_: None):
        for first in range(0, len(batch.inputs), size):
            inputs, labels, positions = to_device(np.stack(batch.sequences(first, size)).astype(np.int64), model.device)
            model.weights.before_micro_batch(is_last=first + size == len(batch.inputs))
            model.run(inputs, labels, positions if settings.masks_documents else None, backward=True)
            beat()


class _Tracer:
    """The hooks, which look at each module's input and output and at the gradients of both."""

    def __init__(self, blocks: int) -> None:
        self._depths = {"embedding": 0, **{str(number): number + 1 for number in range(blocks)}, "head": blocks + 1}
        self._looked_at = 0
        self.first: _Finding | None = None

    def look(self, phase: int, owner: str, words: str, tensor: Tensor) -> None:
        """`owner` is the name of the module or the weight that the tensor belongs to."""
        self._looked_at += 1
        if local(tensor.detach()).isfinite().all():
            return
        depth = self._depths[layer_of(owner)]
        if phase in (_BACKWARD, _WEIGHTS_GRADIENT):
            depth = self._depths["head"] - depth
        finding = _Finding(phase, depth, self._looked_at, words)
        self.first = min(self.first or finding, finding)

    def on_input(self, name: str, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not arguments or not _is_floats(arguments[0]):
            return None
        own = arguments[0].view_as(arguments[0])  # Its gradient is this module's alone, and no sum over all readers.
        self._watch(name, f"the input of {name}", own)
        return own, *arguments[1:]

    def on_output(self, name: str, module: nn.Module, arguments: object, result: Any) -> None:
        for tensor in result if isinstance(result, tuple) else [result]:
            if _is_floats(tensor):
                self._watch(name, f"the output of {name}", tensor)

    def _watch(self, name: str, words: str, tensor: Tensor) -> None:
        def on_gradient(gradient: Tensor | None) -> None:
            if gradient is not None:
                self.look(_BACKWARD, name, f"the gradient of {words}, in the backward pass", gradient)

        self.look(_FORWARD, name, f"{words}, in the forward pass", tensor)
        if tensor.requires_grad:
            tensor.register_hook(on_gradient)


def _is_floats(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
