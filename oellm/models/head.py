"""The output projection, fused with the cross-entropy so that the full logits never exist."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Optional

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from oellm.models.scores import token_scores
from oellm.models.shards import gather_sequence, local, own_region

# (logits, labels, z-loss coefficient, the mesh that splits the vocabulary) to (each row's cross-entropy,
# its log of the sum of exponentials, the gradient of the summed loss with respect to the logits).
# Labels count from this rank's first logit, so one that another rank holds is out of range.
RowLoss = Callable[[Tensor, Tensor, float, Optional[DeviceMesh]], tuple[Tensor, Tensor, Tensor]]


def _label_logits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The labels' logits, 0 for those held elsewhere; a column for each label; and whether it is the right one."""
    columns = labels.clamp(0, logits.shape[1] - 1)[:, None]
    is_held = columns == labels[:, None]
    return torch.where(is_held, logits.gather(1, columns).float(), 0.0), columns, is_held


def _over_vocabulary(log_total: Tensor, chosen: Tensor, mesh: DeviceMesh | None) -> tuple[Tensor, Tensor]:
    if mesh is None:
        return log_total, chosen
    parts = collectives.all_gather_tensor(torch.stack([log_total, chosen])[None], 0, mesh)
    return parts[:, 0].logsumexp(dim=0), parts[:, 1].sum(dim=0)


def row_loss_in_place(
    logits: Tensor, labels: Tensor, z_loss: float, mesh: DeviceMesh | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For eager mode, where each temporary would be as large as the logits. It overwrites them."""
    chosen, columns, is_held = _label_logits(logits, labels)
    work = logits.float()
    peak = work.amax(dim=1, keepdim=True)
    log_total = work.sub_(peak).exp_().sum(dim=1, keepdim=True).log() + peak
    log_total, chosen = _over_vocabulary(log_total, chosen, mesh)
    work.mul_((peak - log_total).exp() * (1 + 2 * z_loss * log_total)).scatter_add_(1, columns, -is_held.float())
    return log_total - chosen, log_total, logits.copy_(work)


def row_loss_for_compile(
    logits: Tensor, labels: Tensor, z_loss: float, mesh: DeviceMesh | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The same in reductions and pointwise operations, which the compiler fuses."""
    log_total = logits.float().logsumexp(dim=1, keepdim=True)
    log_total, chosen = _over_vocabulary(log_total, _label_logits(logits, labels)[0], mesh)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (logits.float() - log_total).exp() * (1 + 2 * z_loss * log_total) - is_label.float()
    return log_total - chosen, log_total, gradient.to(logits.dtype)


class _FusedLoss(torch.autograd.Function):
    """The loss is a scalar, so both gradients can be made chunk by chunk in the forward pass, up to a factor.

    That takes the plain loss's three matrix products and recomputes nothing.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: Head, learns: bool
    ) -> tuple[Tensor, Tensor]:
        is_valid = labels[:, None] >= 0
        labels = labels - own_region(head.weight)[0].start
        losses = torch.empty(len(hidden), 2, dtype=torch.float32, device=hidden.device)
        buffer = hidden.new_empty(min(head.chunk_tokens, len(hidden)), len(weight))
        if learns:
            hidden_gradient = torch.empty_like(hidden)
            weight_gradient = torch.zeros_like(weight, dtype=torch.float32)
        for first in range(0, len(hidden), head.chunk_tokens):
            rows = slice(first, first + head.chunk_tokens)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(labels[rows])])
            entropy, log_total, gradient = head.row_loss(logits, labels[rows], head.z_loss, head.mesh)
            losses[rows] = torch.cat([entropy, log_total.square()], dim=1)
            if not learns:
                continue
            # Ignored rows are zeroed on the narrow side of each product, not in the wide gradient.
            keep = is_valid[rows]
            hidden_gradient[rows] = (gradient @ weight) * keep
            if weight.dtype == torch.float32:
                weight_gradient.addmm_(gradient.T, hidden[rows] * keep)
            else:
                weight_gradient += gradient.T @ (hidden[rows] * keep)
        if learns:
            ctx.save_for_backward(hidden_gradient, weight_gradient.to(weight.dtype))
        losses = torch.where(is_valid, losses, 0.0)
        ctx.mark_non_differentiable(losses)
        return (losses[:, 0] + head.z_loss * losses[:, 1]).sum(), losses

    @staticmethod
    def backward(ctx: Any, factor: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(_scaled(gradient, factor) for gradient in ctx.saved_tensors), None, None, None


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """A factor with a dimension is not rounded to the gradient's type first, as a scalar would be."""
    return torch.mul(gradient, factor.reshape(1), out=torch.empty_like(gradient))


class Head(nn.Module):
    """The loss runs inside this forward pass, which is where FSDP has the weight gathered."""

    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, dim))
        self.chunk_tokens, self.z_loss = 256, 0.0
        self.row_loss: RowLoss = row_loss_in_place

    @property
    def mesh(self) -> DeviceMesh | None:
        """During the forward pass, the ranks that split the vocabulary."""
        return self.weight.device_mesh if isinstance(self.weight, DTensor) else None

    def forward(self, hidden: Tensor, labels: Tensor | None = None, losses_out: Tensor | None = None) -> Tensor:
        """The logits; or with labels, the sum of the losses at the positions whose label is not negative.

        In evaluation mode, `losses_out` gets the figures of `oellm.models.scores`.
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
