"""The output projection, fused with the cross-entropy so that the full logits never exist."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# (logits, labels) to (each row's loss in float32, the gradient of their sum with respect to the logits).
RowLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def row_loss_in_place(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For eager mode, where each temporary would be as large as the logits. It overwrites them."""
    work, labels = logits.float(), labels[:, None]
    work -= work.amax(dim=1, keepdim=True)
    chosen = work.gather(1, labels)
    total = work.exp_().sum(dim=1, keepdim=True)
    work.div_(total).scatter_add_(1, labels, torch.full_like(chosen, -1.0))
    return (total.log() - chosen).squeeze(1), logits.copy_(work)


def row_loss_for_compile(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The same in reductions and pointwise operations, which the compiler fuses."""
    log_total = logits.float().logsumexp(dim=1, keepdim=True)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (logits.float() - log_total).exp() - is_label.float()
    return (log_total - logits.gather(1, labels[:, None]).float()).squeeze(1), gradient.to(logits.dtype)


class _FusedLoss(torch.autograd.Function):
    """The loss is a scalar, so both gradients can be made chunk by chunk in the forward pass, up to a factor.

    That takes the plain loss's three matrix products and recomputes nothing.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: Head, learns: bool) -> Tensor:
        is_valid = labels >= 0
        labels = labels.clamp(min=0)
        losses = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
        buffer = hidden.new_empty(min(head.chunk_tokens, len(hidden)), len(weight))
        if learns:
            hidden_gradient = torch.empty_like(hidden)
            weight_gradient = torch.zeros_like(weight, dtype=torch.float32)
        for first in range(0, len(hidden), head.chunk_tokens):
            rows = slice(first, first + head.chunk_tokens)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(labels[rows])])
            losses[rows], gradient = head.row_loss(logits, labels[rows])
            if not learns:
                continue
            # Ignored rows are zeroed on the narrow side of each product, not in the wide gradient.
            keep = is_valid[rows, None]
            hidden_gradient[rows] = (gradient @ weight) * keep
            if weight.dtype == torch.float32:
                weight_gradient.addmm_(gradient.T, hidden[rows] * keep)
            else:
                weight_gradient += gradient.T @ (hidden[rows] * keep)
        if learns:
            ctx.save_for_backward(hidden_gradient, weight_gradient.to(weight.dtype))
        return torch.where(is_valid, losses, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(_scaled(gradient, factor) for gradient in ctx.saved_tensors), None, None, None


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """A factor with a dimension is not rounded to the gradient's type first, as a scalar would be."""
    return torch.mul(gradient, factor.reshape(1), out=torch.empty_like(gradient))


class Head(nn.Module):
    """The loss runs inside this forward pass, which is where FSDP has the whole weight gathered."""

    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, dim))
        self.chunk_tokens = 256
        self.row_loss: RowLoss = row_loss_in_place

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        """The logits; or with labels, the sum of the losses at the positions whose label is not negative."""
        if labels is None:
            return nn.functional.linear(hidden, self.weight)
        return _FusedLoss.apply(hidden.flatten(0, -2), self.weight, labels.flatten(), self, torch.is_grad_enabled())
