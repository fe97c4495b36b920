"""Who owns a model's weights and gradients during a step, and the owner for a model that no rank splits.

An owner keeps the weights in float32, lets the model compute with copies in the type of the arithmetic, and sums the
gradients over micro-batches and ranks in float32. The other owner is FSDP, in `fsdp`.
"""

from __future__ import annotations

import contextlib
import math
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

    def after_backward(self) -> None:
        """Take in the gradients that no hook has taken."""

    def evaluating(self) -> AbstractContextManager[None]:
        """The context for forward passes that no backward pass follows."""


class _Bucket:
    """The float32 gradients of some weights, as views of one flat tensor. It has memory only while it is needed."""

    def __init__(self, weights: Sequence[nn.Parameter], computed_with: Sequence[nn.Parameter]) -> None:
        self.weights = weights
        self.computed_with = computed_with  # For each weight, its copy or itself. Autograd leaves the gradient there.
        sizes = [ALIGNMENT * math.ceil(weight.numel() / ALIGNMENT) for weight in weights]
        self.flat = weights[0].new_empty(sum(sizes))
        rooms = self.flat.split(sizes)
        self.gradients = [room[: weight.numel()].view(weight.shape) for weight, room in zip(weights, rooms)]
        self.used: set[int] = set()  # The indices of the weights that have had a gradient.
        self.reduction: dist.Work | None = None
        self.release()

    def release(self) -> None:
        """Free the memory and keep the views, which are slow to make."""
        self.flat.untyped_storage().resize_(0)
        self.used.clear()
        self._has_memory = False

    def reset_to_zero(self) -> None:
        if not self._has_memory:
            self.flat.untyped_storage().resize_(self.flat.nbytes)
            self._has_memory = True
        self.flat.zero_()

    def is_complete(self) -> bool:
        """Whether the backward pass that is running has reached all of its weights."""
        return all(tensor.grad is not None for tensor in self.computed_with)

    def collect(self) -> None:
        """Add the gradients that autograd has left, and free them."""
        gradients = enumerate(tensor.grad for tensor in self.computed_with)
        arrived = {index: gradient for index, gradient in gradients if gradient is not None}
        if arrived and self.reduction is not None:
            raise RunError("A weight got two gradients in one backward pass. Checkpoint with use_reentrant=False.")
        is_first = not self._has_memory
        if is_first:
            self.reset_to_zero()
        if not arrived:
            return

        totals = [self.gradients[index] for index in arrived]
        if is_first:  # From bf16 to float32, copying is one kernel, and adding is one for each tensor.
            torch._foreach_copy_(totals, list(arrived.values()))
        else:
            torch._foreach_add_(totals, list(arrived.values()))
        self.used.update(arrived)
        for tensor in self.computed_with:
            tensor.grad = None

    def start_reduction(self) -> None:
        # Another rank may have used a weight that this one did not. The replicas must stay equal, so all update it.
        self.used.update(range(len(self.weights)))
        self.reduction = dist.all_reduce(self.flat, async_op=True)


class WholeWeights:
    """Every rank holds all weights as plain tensors, and sums the gradients in a few flat buffers.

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
            (module, name, weight, self._copies[weight])
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
            if weight in self._copies
        ]

        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self._buckets = []
        for weights in _in_buckets(trainable[::-1]):  # The backward pass reaches the last weights first.
            computed_with = [self._copies.get(weight, weight) for weight in weights]
            self._buckets.append(_Bucket(weights, computed_with))
        # A hook on every weight would cost the host more than the additions do. The last bucket ends with the pass.
        for bucket in self._buckets[:-1]:
            bucket.computed_with[-1].register_post_accumulate_grad_hook(self._collect_complete_buckets)
        self._collected = 0  # The buckets that the running backward pass is done with.
        self._reduces = False  # Whether it sums them over the replicas too.
        # Set for a CUDA graph. A replay writes to the addresses of the capture and runs no Python, so the buckets
        # must keep their memory, and their record of the weights that have had a gradient.
        self.has_fixed_buffers = False

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        with self.accumulating_alone():
            yield
        if self._replicas > 1:
            self._finish_reductions()
        for bucket in self._buckets:
            for index in bucket.used:  # Without a gradient, optimizers leave a weight alone, and do not decay it.
                bucket.weights[index].grad = bucket.gradients[index]

    @contextlib.contextmanager
    def accumulating_alone(self) -> Iterator[None]:
        """The part of `accumulating` that involves no other rank. Its result is in `gradients`."""
        self._collected = 0
        self._reduces = False
        for bucket in self._buckets:
            bucket.reduction = None
            for weight in bucket.weights:
                weight.grad = None
            if self.has_fixed_buffers:
                bucket.reset_to_zero()
            else:  # The first micro-batch's activations get the room.
                bucket.release()
        with self._computing():
            yield

    def before_micro_batch(self, is_last: bool) -> None:
        self._reduces = is_last and self._replicas > 1

    def after_backward(self) -> None:
        for bucket in self._buckets:
            bucket.collect()
            if self._reduces and bucket.reduction is None:
                bucket.start_reduction()
        self._collected = 0

    def evaluating(self) -> AbstractContextManager[None]:
        return self._computing()

    def gradients(self) -> dict[nn.Parameter, Tensor]:
        """The buffer of each trainable weight."""
        return {weight: total for bucket in self._buckets for weight, total in zip(bucket.weights, bucket.gradients)}

    def drop_uncollected(self) -> None:
        """Forget what a backward pass that failed has left."""
        for bucket in self._buckets:
            for tensor in bucket.computed_with:
                tensor.grad = None

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """Put fresh copies in the places of the weights. In float32 there are none."""
        if self._copies:
            with torch.no_grad():
                torch._foreach_copy_(list(self._copies.values()), list(self._copies))
        for module, name, _, copy in self._places:
            module._parameters[name] = copy
        try:
            yield
        finally:
            for module, name, weight, _ in self._places:
                module._parameters[name] = weight

    def _collect_complete_buckets(self, _: Tensor) -> None:
        """The hook. It keeps the order of the buckets, because all replicas must sum them in the same order."""
        for bucket in self._buckets[self._collected :]:
            if not bucket.is_complete():
                return
            bucket.collect()
            self._collected += 1
            if self._reduces:
                bucket.start_reduction()

    def _finish_reductions(self) -> None:
        for bucket in self._buckets:
            if bucket.reduction is None:
                bucket.start_reduction()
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
