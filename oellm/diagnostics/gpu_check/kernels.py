"""Single fast operations against their plain forms in float64. Each is meant to run in a process of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def fused_loss_error(device: str, dtype: str, backend: str, tokens: int, vocab_size: int) -> float:
    """The relative error of the fused loss and of its two gradients."""
    import torch

    from oellm.loss.fused import FusedLoss, exponentiate
    from oellm.models.head import Head

    torch.manual_seed(0)
    head = Head(256, vocab_size).to(device, getattr(torch, dtype))
    chunk_tokens = tokens * 2 // 5  # The last chunk is shorter than the others.
    z_loss = 1e-3
    compiled = torch.compile(exponentiate, backend=backend, fullgraph=True, dynamic=False)
    head.loss_function = FusedLoss(chunk_tokens, z_loss, compiled)
    torch.nn.init.normal_(head.weight, std=1 / 16)
    hidden = torch.randn(tokens, 256).to(head.weight).requires_grad_()
    labels = torch.randint(vocab_size, (tokens,)).masked_fill(torch.rand(tokens) < 0.2, -100).to(device)
    logits = hidden.double() @ head.weight.double().T
    plain = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    plain = plain + z_loss * logits[labels >= 0].logsumexp(dim=1).square().sum()
    fused = head(hidden, labels).total
    inputs = [hidden, head.weight]
    return _error([fused, *torch.autograd.grad(fused, inputs)], [plain, *torch.autograd.grad(plain, inputs)])


def flex_attention_error(device: str, dtype: str, backend: str, length: int) -> float:
    """The relative error of FlexAttention against the dense mask, and on GPUs that of its gradients."""
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    from oellm.models.attention import attend
    from oellm.models.masks import block_mask, dense_mask

    torch.manual_seed(0)
    has_backward = device == "cuda"
    index = torch.arange(length)
    starts_document = torch.rand(2, length) < 5 / length
    document_start = (index * starts_document).cummax(dim=1).values
    positions = (index - document_start).to(device)
    given = [torch.randn(2, length, heads, 64).to(device, getattr(torch, dtype)) for heads in (4, 2, 2)]
    given = [tensor.requires_grad_(has_backward) for tensor in given]
    dense = attend(*(tensor.double() for tensor in given), dense_mask(positions))  # type: ignore[call-arg]
    mask = block_mask(positions)
    if backend != "inductor":
        q, k, v = (tensor.transpose(1, 2) for tensor in given)
        return _error([flex_attention(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)], [dense])
    flex = attend(*given, mask)  # type: ignore[call-arg]
    if not has_backward:
        return _error([flex], [dense])
    upstream = torch.randn_like(dense)
    flex_gradients = torch.autograd.grad(flex, given, upstream.to(flex.dtype))
    dense_gradients = torch.autograd.grad(dense, given, upstream)
    return _error([flex, *flex_gradients], [dense, *dense_gradients])


def _error(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The largest relative error of the pairs, or NaN if any is NaN."""
    import torch

    errors = []
    for got, wanted in zip(ours, exact):
        errors.append((got.double() - wanted.double()).norm() / wanted.double().norm())
    return torch.stack(errors).max().item()
