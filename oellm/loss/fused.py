"""The head's matmul fused with the cross-entropy, a chunk of tokens at a time, so that the full logits never exist."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from oellm.loss.padding import pad_vocabulary, padded_logits
from oellm.loss.scores import SCORE_NAMES, token_scores
from oellm.models.head import HeadLoss
from oellm.parallel.shards import gather_sequence, local, own_region

LOG2_E = math.log2(math.e)  # Powers of two take half the time of powers of e.
CACHED_VALUES = 1 << 17  # In float32, this fills half of the cache that a server's core has to itself.


class Exponentials(NamedTuple):
    values: Tensor  # (tokens, vocabulary): exp(logit - peak), in the type of the logits.
    peak: Tensor  # (tokens, 1): the largest logit, in float32.
    total: Tensor  # (tokens, 1): the sum of the values, in float32.


def exponentiate(logits: Tensor, mesh: DeviceMesh | None) -> Exponentials:
    """All the work that touches every logit. It may overwrite them. `mesh` has the ranks that split the vocabulary."""
    if logits.is_cpu and mesh is None and not torch.compiler.is_compiling():
        tokens = max(1, torch.get_num_threads() * CACHED_VALUES // logits.shape[1])
        if len(logits) > tokens:  # On a few tokens, only the first of four sweeps waits for the memory.
            parts = [exponentiate(part, None) for part in logits.split(tokens)]
            peak = torch.cat([part.peak for part in parts])
            return Exponentials(logits, peak, torch.cat([part.total for part in parts]))

    peak = _over_vocabulary(logits.amax(dim=1, keepdim=True).float(), "max", mesh)
    powers = logits.float()
    if torch.compiler.is_compiling():  # In place, the compiler would write a temporary and copy it.
        powers = (powers * LOG2_E - peak * LOG2_E).exp2()
        logits = powers.to(logits.dtype)
    else:
        logits.copy_(torch.add(-peak * LOG2_E, powers, alpha=LOG2_E, out=powers).exp2_())
    return Exponentials(logits, peak, _over_vocabulary(powers.sum(dim=1, keepdim=True), "sum", mesh))


@dataclass(frozen=True)
class FusedLoss:
    """A `Head.loss_function`. In training it gives each token's `loss` and `z_loss`, and otherwise its scores."""

    chunk_tokens: int
    z_loss: float = 0.0  # The weight of the squared logarithm of the softmax's denominator.
    exponentiate: Callable[[Tensor, DeviceMesh | None], Exponentials] = exponentiate  # It may be compiled.

    def __call__(self, hidden: Tensor, weight: Tensor, labels: Tensor, training: bool) -> HeadLoss:
        # Under tensor parallelism, a rank holds a part of the vocabulary and needs every token.
        mesh = weight.device_mesh if isinstance(weight, DTensor) else None
        if mesh is not None:
            hidden = gather_sequence(hidden, mesh)
        hidden = hidden.flatten(0, -2)
        first_id = own_region(weight)[0].start

        if not training:
            scores = token_scores(hidden, local(weight), labels.flatten(), first_id, self.chunk_tokens, mesh)
            by_token = dict(zip(SCORE_NAMES, scores.unflatten(0, labels.shape).unbind(-1)))
            return HeadLoss(by_token["loss"].sum(), by_token)
        needs_gradients = torch.is_grad_enabled()
        total, losses = _Chunked.apply(hidden, local(weight), labels.flatten(), first_id, mesh, self, needs_gradients)
        cross_entropy, z_loss = losses.unflatten(0, labels.shape).unbind(-1)
        return HeadLoss(total, {"loss": cross_entropy, "z_loss": z_loss})


class _Chunked(torch.autograd.Function):
    """The loss is a scalar, so the forward pass can make both gradients, up to a factor, while it has each chunk.

    That takes the three matmuls of the plain loss, and computes nothing twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        first_id: int,
        mesh: DeviceMesh | None,
        settings: FusedLoss,
        needs_gradients: bool,
    ) -> tuple[Tensor, Tensor]:
        vocab_size = len(weight)
        weight = pad_vocabulary(weight)
        is_target = labels[:, None] >= 0
        own_labels = labels[:, None] - first_id  # This rank's weight holds the vocabulary from `first_id` on.
        columns = own_labels.clamp(0, vocab_size - 1)
        is_held = columns == own_labels  # Otherwise the label is in another rank's vocabulary, or is no target.
        losses = torch.empty(len(hidden), 2, dtype=torch.float32, device=hidden.device)
        buffer = hidden.new_empty(min(settings.chunk_tokens, len(hidden)), len(weight))
        if needs_gradients:
            hidden_gradient = torch.empty_like(hidden)
            weight_gradient = torch.zeros_like(weight, dtype=torch.float32)

        for first in range(0, len(hidden), settings.chunk_tokens):
            chunk = slice(first, first + settings.chunk_tokens)
            logits = padded_logits(hidden[chunk], weight, vocab_size, buffer)
            at_column = logits.gather(1, columns[chunk]).float()
            label_logit = _over_vocabulary(torch.where(is_held[chunk], at_column, 0.0), "sum", mesh)
            values, peak, total = settings.exponentiate(logits, mesh)
            log_total = total.log() + peak
            losses[chunk] = torch.cat([log_total - label_logit, log_total.square()], dim=1)
            if not needs_gradients:
                continue

            # The logits' gradient is scale * values - one_hot. The scale goes on the narrow factor of each matmul,
            # which saves a sweep over the logits. The one is taken off before the matmuls: taken off afterwards,
            # it would cancel against a rounded result.
            scale = (1 + 2 * settings.z_loss * log_total) / total
            scale = torch.where(scale == 0, 1e-20, scale)  # The z-loss can cancel it, and the next line divides by it.
            values.scatter_(1, columns[chunk], ((at_column - peak).exp() - is_held[chunk] / scale).to(values.dtype))
            scale *= is_target[chunk]
            hidden_gradient[chunk] = (values @ weight) * scale
            _add_matmul(weight_gradient, values.T, (hidden[chunk] * scale).to(values.dtype))
            del values  # Compiled, they are a tensor of their own, which would live beside the next chunk's.

        if needs_gradients:
            del buffer, logits  # This makes room for the copy on the next line.
            ctx.save_for_backward(hidden_gradient, weight_gradient[:vocab_size].to(weight.dtype))
        losses = torch.where(is_target, losses, 0.0)
        ctx.mark_non_differentiable(losses)
        return (losses[:, 0] + settings.z_loss * losses[:, 1]).sum(), losses

    @staticmethod
    def backward(ctx: Any, factor: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, weight_gradient = ctx.saved_tensors
        factor = factor.reshape(1)  # With an axis, it is not rounded to the gradients' type first.
        return hidden_gradient.mul_(factor), weight_gradient.mul_(factor), None, None, None, None, None


def _over_vocabulary(own: Tensor, operation: str, mesh: DeviceMesh | None) -> Tensor:
    if mesh is None:
        return own
    return collectives.wait_tensor(collectives.all_reduce(own, operation, mesh))


def _add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is float32, whatever the factors are."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right
