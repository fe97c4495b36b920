"""The output projection, fused with the cross-entropy so that the full logits never exist."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from oellm.loss.scores import token_scores
from oellm.parallel.shards import gather_sequence, local, own_region

LOG2_E = math.log2(math.e)  # Powers of two take half the time.
CACHED_VALUES = 1 << 17  # In float32, half of the cache that a server's core has to itself.


def _over_vocabulary(own: Tensor, operation: str, mesh: DeviceMesh | None) -> Tensor:
    return own if mesh is None else collectives.wait_tensor(collectives.all_reduce(own, operation, mesh))


def exponentiate(logits: Tensor, mesh: DeviceMesh | None) -> tuple[Tensor, Tensor, Tensor]:
    """exp(logit - peak), then each row's peak and the sum of those, in float32. It may overwrite the logits.

    This is all the work on the wide side of the loss. Compiled, it reads the logits twice and writes them once.
    """
    if logits.is_cpu and mesh is None and not torch.compiler.is_compiling():
        rows = max(1, torch.get_num_threads() * CACHED_VALUES // logits.shape[1])
        if len(logits) > rows:  # Of the four passes over a few rows, only the first waits for the memory.
            parts = [exponentiate(part, None) for part in logits.split(rows)]
            return logits, torch.cat([part[1] for part in parts]), torch.cat([part[2] for part in parts])
    peak = _over_vocabulary(logits.amax(dim=1, keepdim=True).float(), "max", mesh)
    powers = logits.float()
    if torch.compiler.is_compiling():  # In place, the compiler would write a temporary and copy it.
        powers = (powers * LOG2_E - peak * LOG2_E).exp2()
        logits = powers.to(logits.dtype)
    else:
        logits.copy_(torch.add(-peak * LOG2_E, powers, alpha=LOG2_E, out=powers).exp2_())
    return logits, peak, _over_vocabulary(powers.sum(dim=1, keepdim=True), "sum", mesh)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is float32, whatever the factors are."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _FusedLoss(torch.autograd.Function):
    """The loss is a scalar, so both gradients can be made chunk by chunk in the forward pass, up to a factor.

    That takes the plain loss's three matrix products and recomputes nothing.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: Head, learns: bool
    ) -> tuple[Tensor, Tensor]:
        is_valid = labels[:, None] >= 0
        labels = labels[:, None] - own_region(head.weight)[0].start
        columns = labels.clamp(0, len(weight) - 1)
        is_held = columns == labels  # Otherwise the label is another rank's, or nobody's.
        losses = torch.empty(len(hidden), 2, dtype=torch.float32, device=hidden.device)
        buffer = hidden.new_empty(min(head.chunk_tokens, len(hidden)), len(weight))
        if learns:
            hidden_gradient = torch.empty_like(hidden)
            weight_gradient = torch.zeros_like(weight, dtype=torch.float32)
        for first in range(0, len(hidden), head.chunk_tokens):
            rows = slice(first, first + head.chunk_tokens)
            wide = torch.mm(hidden[rows], weight.T, out=buffer[: len(labels[rows])])
            at_column = wide.gather(1, columns[rows]).float()
            chosen = _over_vocabulary(torch.where(is_held[rows], at_column, 0.0), "sum", head.mesh)
            wide, peak, total = head.exponentiate(wide, head.mesh)
            log_total = total.log() + peak
            losses[rows] = torch.cat([log_total - chosen, log_total.square()], dim=1)
            if not learns:
                continue
            # The logits' gradient is scale * wide - one_hot. The scale is applied on the narrow side of each product,
            # which saves a pass. The one goes into `wide`: taken off later, it would cancel a rounded product.
            scale = (1 + 2 * head.z_loss * log_total) / total
            scale = torch.where(scale == 0, 1e-20, scale)
            wide.scatter_(1, columns[rows], ((at_column - peak).exp() - is_held[rows] / scale).to(wide.dtype))
            scale *= is_valid[rows]
            hidden_gradient[rows] = (wide @ weight) * scale
            _add_product(weight_gradient, wide.T, (hidden[rows] * scale).to(wide.dtype))
        if learns:
            del buffer, wide
            ctx.save_for_backward(hidden_gradient, weight_gradient.to(weight.dtype))
        losses = torch.where(is_valid, losses, 0.0)
        ctx.mark_non_differentiable(losses)
        return (losses[:, 0] + head.z_loss * losses[:, 1]).sum(), losses

    @staticmethod
    def backward(ctx: Any, factor: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # A factor with a dimension is not rounded to the gradient's type first, as a scalar would be.
        return *(gradient.mul_(factor.reshape(1)) for gradient in ctx.saved_tensors), None, None, None


class Head(nn.Module):
    """The loss runs inside this forward pass, which is where FSDP has the weight gathered."""

    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, dim))
        self.chunk_tokens, self.z_loss = 256, 0.0
        self.exponentiate = exponentiate

    @property
    def mesh(self) -> DeviceMesh | None:
        """During the forward pass, the ranks that split the vocabulary."""
        return self.weight.device_mesh if isinstance(self.weight, DTensor) else None

    def forward(self, hidden: Tensor, labels: Tensor | None = None, losses_out: Tensor | None = None) -> Tensor:
        """The logits; or with labels, the sum of the losses at the positions whose label is not negative.

        In evaluation mode, `losses_out` gets the figures of `oellm.loss.scores`.
        """
        if self.mesh is not None:
            hidden = gather_sequence(hidden, self.mesh)
        if labels is None:
            return self._whole(nn.functional.linear(hidden, local(self.weight)))
        if not self.training and losses_out is not None:
            weight, first_id = local(self.weight), own_region(self.weight)[0].start
            scores = token_scores(
                hidden.flatten(0, -2), weight, labels.flatten(), first_id, self.chunk_tokens, self.mesh
            )
            return losses_out.copy_(scores.view_as(losses_out))[..., 0].sum()
        learns = torch.is_grad_enabled()
        total, losses = _FusedLoss.apply(hidden.flatten(0, -2), local(self.weight), labels.flatten(), self, learns)
        if losses_out is not None:
            losses_out.copy_(losses.view_as(losses_out))
        return total

    def _whole(self, logits: Tensor) -> Tensor:
        if self.mesh is None:
            return logits
        whole = torch.empty(*logits.shape[:-1], len(self.weight), device="meta")
        return DTensor.from_local(logits, self.mesh, [Shard(2)], shape=whole.shape, stride=whole.stride()).full_tensor()
