"""Figures by layer: the sizes of activations, attention logits, gradients and updates, at sampled steps.

The step's own forward and backward passes are left alone, so they may be compiled or replayed from a graph.
Activations and logits come from one more forward pass, uncompiled, of the first sequence of the global batch.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from oellm.data.loading.loader import Batch
from oellm.models.head import HeadLoss
from oellm.parallel.collectives import to_device
from oellm.parallel.model import ParallelModel
from oellm.parallel.shards import count_shards, local
from oellm.training.module_state import state_restored
from oellm.training.step import StepResult
from oellm.training.sums import Sums
from oellm.training.watching.uncompiled import blocks_of, uncompiled_blocks

Figures = dict[str, dict[str, float]]  # By figure and then by layer: the field `layers` of metrics.jsonl.
MOST_VALUES_OF_A_WEIGHT = 1 << 16  # So many are kept across the update. A copy of all might not fit.
_SUMS = ("activation_squares", "activation_values", "gradient_squares", "weight_squares", "update_squares")


@dataclass(frozen=True)
class PassSettings:
    """What a pass outside the step must know of the job."""

    sequences: int  # The fewest that a backward pass takes: 1, or a pipeline's whole micro-batch.
    masks_documents: bool
    stage_ranks: int  # The number of ranks in one pipeline stage.


def layer_of(name: str) -> str:
    """The block that a parameter or a module lies in, or else "embedding" or "head"."""
    first, *rest = name.split(".")
    if first == "layers" and rest:
        return rest[0]
    if first == "tok_embeddings":
        return "embedding"
    return "head"


class LayerFigures:
    """All ranks call `before_update` and `after_update` together. Outside the sampled steps they do nothing."""

    def __init__(self, freq: int, settings: PassSettings, model: ParallelModel, weights: Mapping[str, Tensor]) -> None:
        """`weights` are this rank's trainable parameters. A `freq` of 0 samples no step."""
        self._freq = freq
        self._settings = settings
        self._model = model
        self._weights = weights
        self._layers = ["embedding", *model.declared, "head"]
        # Of the step that is being sampled:
        self._addends: dict[tuple[str, str], list[Tensor]] = defaultdict(list)  # By one of _SUMS and by layer.
        self._logits: dict[str, list[Tensor]] = defaultdict(list)
        self._old_values: list[Tensor] = []

    def is_due(self, step: int) -> bool:
        return self._freq > 0 and (step == 1 or step % self._freq == 0)

    @torch.no_grad()
    def before_update(self, step: int, batch: Batch) -> None:
        """Call this while the weights have the summed loss's gradients, and are still those that gave them."""
        if not self.is_due(step):
            return
        self._watch_forward_pass(batch)
        with_gradient = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        self._add_squares("gradient_squares", {name: local(gradient) for name, gradient in with_gradient.items()})
        self._old_values = [_sample(weight).clone() for weight in self._weights.values()]

    @torch.no_grad()
    def after_update(self, result: StepResult) -> Figures | None:
        """The step's figures, if it is sampled. Then the host waits for the device."""
        if not self.is_due(result.step):
            return None
        changes = [_sample(weight) - old for weight, old in zip(self._weights.values(), self._old_values)]
        self._add_squares("weight_squares", dict(zip(self._weights, self._old_values)))
        self._add_squares("update_squares", dict(zip(self._weights, changes)))
        targets = Sums.over(result.sums, {}).targets.item()
        figures = self._figures(max(targets, 1))
        self._addends.clear()
        self._logits.clear()
        self._old_values = []
        return figures

    def _watch_forward_pass(self, batch: Batch) -> None:
        model = self._model
        first = to_device(np.stack(batch.sequences(0, 1)).astype(np.int64), model.device)
        if dist.get_world_size() > 1:  # All take the same sequence, so that no figure depends on the number of ranks.
            dist.broadcast(first, 0)
        inputs, labels, positions = first
        with contextlib.ExitStack() as stack:
            stack.enter_context(_leaving_no_trace(model))
            stack.enter_context(_without_head(model))
            stack.enter_context(model.evaluating())
            stack.enter_context(uncompiled_blocks(model, lambda number, logit: self._logits[number].append(logit)))
            for number, block in blocks_of(model).items():
                stack.enter_context(block.register_forward_hook(functools.partial(self._add_activation, number)))
            model.run_for_hooks(inputs, labels, positions if self._settings.masks_documents else None)

    def _add_activation(self, number: str, block: nn.Module, arguments: object, hidden: Tensor) -> None:
        norm = torch.linalg.vector_norm(hidden, dtype=torch.float32).double()
        self._addends["activation_squares", number].append(norm.square())
        self._addends["activation_values", number].append(torch.full_like(norm, hidden.numel()))

    def _add_squares(self, name_of_sum: str, values: Mapping[str, Tensor]) -> None:
        """Add this rank's share of sums of squares over whole weights. `values` are its shards, or samples."""
        values = {name: each for name, each in values.items() if each.numel()}
        if not values:
            return
        factors = []
        for name, each in values.items():
            weight = self._weights[name]
            replicas = self._settings.stage_ranks // count_shards(weight)
            factors.append(local(weight).numel() / each.numel() / replicas)
        norms = torch.stack(torch._foreach_norm(list(values.values()))).double()
        for name, share in zip(values, norms.square() * to_device(np.array(factors), norms.device)):
            self._addends[name_of_sum, layer_of(name)].append(share)

    def _figures(self, targets: float) -> Figures:
        sums = self._sums_over_ranks()
        logits = self._largest_logits_of_ranks()
        figures: Figures = {"activation": {}, "attention_logit": {}, "gradient": {}, "update": {}}
        for layer in self._layers:
            if sums["activation_values", layer]:
                mean_square = sums["activation_squares", layer] / sums["activation_values", layer]
                figures["activation"][layer] = math.sqrt(mean_square)
            if logits[layer] != -math.inf:
                figures["attention_logit"][layer] = logits[layer]
            if sums["weight_squares", layer]:  # A frozen layer has neither, nor has a head that is only a tied matrix.
                figures["gradient"][layer] = math.sqrt(sums["gradient_squares", layer]) / targets
                figures["update"][layer] = math.sqrt(sums["update_squares", layer] / sums["weight_squares", layer])
        return figures

    def _sums_over_ranks(self) -> dict[tuple[str, str], float]:
        keys = [(name, layer) for name in _SUMS for layer in self._layers]
        zero = torch.zeros((), dtype=torch.float64, device=self._model.device)
        sums = torch.stack([torch.stack([zero, *self._addends[key]]).sum() for key in keys])
        dist.all_reduce(sums)
        return dict(zip(keys, sums.tolist()))

    def _largest_logits_of_ranks(self) -> dict[str, float]:
        none = torch.full((), -math.inf, device=self._model.device)
        logits = torch.stack([torch.stack([none, *self._logits[layer]]).amax() for layer in self._layers])
        logits = torch.where(logits.isnan(), math.inf, logits)  # A collective's maximum may drop a NaN.
        dist.all_reduce(logits, dist.ReduceOp.MAX)
        return dict(zip(self._layers, logits.tolist()))


def _sample(weight: Tensor) -> Tensor:
    """Evenly spaced values of this rank's shard. The stride shares no factor with its size, so it meets all columns."""
    values = local(weight).flatten()
    stride = max(1, math.ceil(len(values) / MOST_VALUES_OF_A_WEIGHT))
    while math.gcd(stride, len(values)) > 1:
        stride += 1
    return values[::stride]


@contextlib.contextmanager
def _leaving_no_trace(model: ParallelModel) -> Iterator[None]:
    """A plug-in's layer may draw random numbers or change its own state. Neither may reach the training."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([model.device] if model.device.type == "cuda" else []))
        for part in model.parts:
            stack.enter_context(state_restored(part))
        yield


@contextlib.contextmanager
def _without_head(model: ParallelModel) -> Iterator[None]:
    """No figure needs the logits, which are much of a small model's work."""
    loss_functions = {part.output: part.output.loss_function for part in model.parts if part.output is not None}
    for head in loss_functions:
        head.loss_function = _no_loss
    yield
    for head, loss_function in loss_functions.items():
        head.loss_function = loss_function


def _no_loss(hidden: Tensor, weight: Tensor, labels: Tensor, training: bool) -> HeadLoss:
    zeros = torch.zeros_like(labels, dtype=torch.float32)
    return HeadLoss(zeros.sum(), {"loss": zeros, "z_loss": zeros})
