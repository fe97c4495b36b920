"""Who owns a model's weights and gradients during a step, and the owner for a model that no rank splits.

An owner keeps the weights in float32, lets the model compute with copies in the type of the arithmetic, and sums the
gradients over micro-batches and ranks in float32. The other owner is FSDP, in `fsdp`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oellm.errors import RunError

BUCKET_VALUES = 1 << 23  # 32 MiB of float32: enough to fill a link, and little to wait for after the backward pass.
ALIGNMENT = 64  # Each gradient starts at a multiple of so many values, as vectorized kernels need.


class Weights(Protocol):
    """Outside these two contexts, the model's parameters are the float32 weights."""

    def accumulating(self) -> AbstractContextManager[None]:
        """The context for a step's micro-batches. After it, each `grad` is the sum over them and over the ranks."""

    def before_micro_batch(self, is_last: bool) -> None:
        """Gradients are summed over the ranks in the last backward pass, where memory allows."""

    def evaluating(self) -> AbstractContextManager[None]:
        """The context for forward passes that no backward pass follows."""


class _Bucket:
    """The gradients of some weights, as views of one flat tensor."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        sizes = [weight.numel() + -weight.numel() % ALIGNMENT for weight in weights]
        self.flat = weights[0].new_zeros(sum(sizes))
        self.gradients = {
            weight: room[: weight.numel()].view(weight.shape) for weight, room in zip(weights, self.flat.split(sizes))
        }
        self.missing = set(weights)  # Those whose gradient of the step's last micro-batch has not arrived.
        self.reduction: dist.Work | None = None


class WholeWeights:
    """Every rank holds all weights as plain tensors, and all gradients in buffers that never move.

    The numbers are those of FSDP's mixed precision. Autocast's would differ: it keeps the residual stream in float32.
    """

    def __init__(self, model: nn.Module, compute_dtype: torch.dtype, replicas: int) -> None:
        """The model's tensors must be on their device. Their values may still change."""
        self._replicas = replicas
        self._copies = {
            weight: nn.Parameter(torch.empty_like(weight, dtype=compute_dtype), weight.requires_grad)
            for weight in model.parameters()
            if weight.is_floating_point() and weight.dtype != compute_dtype
        }
        # A tied weight has two places and one copy.
        self._places = [
            (module, name, weight)
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
            if weight in self._copies
        ]

        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        # The backward pass reaches the last weights first.
        self._buckets = [_Bucket(weights) for weights in _in_buckets(trainable[::-1])]
        for bucket in self._buckets:
            for weight in bucket.gradients:
                collect = functools.partial(self._collect, bucket, weight)
                self._copies.get(weight, weight).register_post_accumulate_grad_hook(collect)
        self._used: set[Tensor] = set()  # The weights that have had a gradient in this step.
        self._is_last_micro_batch = False

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._used.clear()
        for bucket in self._buckets:
            bucket.flat.zero_()
            bucket.missing = set(bucket.gradients)
            bucket.reduction = None
            for weight in bucket.gradients:
                weight.grad = None

        with self._computing():
            yield

        if self._replicas > 1:
            self._finish_reductions()
        for bucket in self._buckets:
            for weight, gradient in bucket.gradients.items():
                if weight in self._used:  # Without a gradient, optimizers leave a weight alone, and do not decay it.
                    weight.grad = gradient

    def before_micro_batch(self, is_last: bool) -> None:
        self._is_last_micro_batch = is_last

    def evaluating(self) -> AbstractContextManager[None]:
        return self._computing()

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """Put fresh copies in the places of the weights. In float32 there are none."""
        if self._copies:
            with torch.no_grad():
                torch._foreach_copy_(list(self._copies.values()), list(self._copies))
        for module, name, weight in self._places:
            module._parameters[name] = self._copies[weight]
        try:
            yield
        finally:
            for module, name, weight in self._places:
                module._parameters[name] = weight

    def _collect(self, bucket: _Bucket, weight: nn.Parameter, computed_with: Tensor) -> None:
        """Add one micro-batch's gradient to the float32 buffer as soon as it exists, and free it."""
        if bucket.reduction is not None:
            raise RunError("A weight got two gradients in one backward pass. Checkpoint with use_reentrant=False.")
        assert computed_with.grad is not None
        bucket.gradients[weight].add_(computed_with.grad)
        computed_with.grad = None
        self._used.add(weight)
        if self._replicas > 1 and self._is_last_micro_batch:
            bucket.missing.discard(weight)
            if not bucket.missing:
                self._start_reductions()

    def _start_reductions(self) -> None:
        """Start to sum the complete buckets over the replicas. All ranks must do so in the same order."""
        for bucket in self._buckets:
            if bucket.missing:
                return
            if bucket.reduction is None:
                bucket.reduction = dist.all_reduce(bucket.flat, async_op=True)

    def _finish_reductions(self) -> None:
        for bucket in self._buckets:
            # This rank did not use these, but another may have. The replicas must stay equal, so all update them.
            self._used |= bucket.missing
            bucket.missing.clear()
        self._start_reductions()
        for bucket in self._buckets:
            assert bucket.reduction is not None
            bucket.reduction.wait()


def _in_buckets(weights: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    buckets: list[list[nn.Parameter]] = []
    room = 0
    for weight in weights:
        if not buckets or weight.numel() > room:
            buckets.append([])
            room = BUCKET_VALUES
        buckets[-1].append(weight)
        room -= weight.numel()
    return buckets
