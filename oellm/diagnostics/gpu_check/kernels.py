"""Single operations on a device. Each runs in a process of its own, so that its caller never holds the device."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

Result = TypeVar("Result")


def in_own_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def hardware(device: str) -> dict[str, Any]:
    import torch

    if device == "cpu":
        return {"device": "CPU", "devices": 1, "threads": torch.get_num_threads(), "has_float8": False}
    card = torch.cuda.get_device_properties(0)
    found = {"device": card.name, "devices": torch.cuda.device_count(), "memory_gib": card.total_memory / 2**30}
    return {**found, "cudnn": torch.backends.cudnn.version(), "has_float8": (card.major, card.minor) >= (8, 9)}


def matmul_flops(device: str, dtype: str) -> float:
    """The best of several bursts of large square products."""
    import torch

    side, products = (8192, 10) if device == "cuda" else (2048, 1)
    left, right, result = torch.randn(3, side, side, device=device, dtype=getattr(torch, dtype))
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(products):
            torch.mm(left, right, out=result)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 * products / min(seconds)


def fused_loss_error(device: str, dtype: str, backend: str, tokens: int, vocab_size: int) -> float:
    """Of the loss and both gradients, against the plain loss in float64."""
    import torch

    from oellm.loss.fused_head import Head, exponentiate

    torch.manual_seed(0)
    head = Head(256, vocab_size).to(device, getattr(torch, dtype))
    head.chunk_tokens, head.z_loss = tokens * 2 // 5, 1e-3
    head.exponentiate = torch.compile(exponentiate, backend=backend, fullgraph=True, dynamic=False)
    torch.nn.init.normal_(head.weight, std=1 / 16)
    hidden = torch.randn(tokens, 256).to(head.weight).requires_grad_()
    labels = torch.randint(vocab_size, (tokens,)).masked_fill(torch.rand(tokens) < 0.2, -100).to(device)
    logits = hidden.double() @ head.weight.double().T
    plain = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    plain = plain + head.z_loss * logits[labels >= 0].logsumexp(dim=1).square().sum()
    fused = head(hidden, labels)
    return _error(*([loss, *torch.autograd.grad(loss, [hidden, head.weight])] for loss in (fused, plain)))


def flex_attention_error(device: str, dtype: str, backend: str, length: int) -> float:
    """Against the dense mask in float64. FlexAttention has a backward pass on GPUs only."""
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    from oellm.models.attention import attend
    from oellm.models.positions import block_document_mask, dense_document_mask

    torch.manual_seed(0)
    index, learns = torch.arange(length), device == "cuda"
    positions = (index - (index * (torch.rand(2, length) < 5 / length)).cummax(dim=1).values).to(device)
    given = [torch.randn(2, length, heads, 64).to(device, getattr(torch, dtype)) for heads in (4, 2, 2)]
    given = [tensor.requires_grad_(learns) for tensor in given]
    dense = attend(*(tensor.double() for tensor in given), dense_document_mask(positions))  # type: ignore[call-arg]
    mask = block_document_mask(positions)
    if backend != "inductor":
        q, k, v = (tensor.transpose(1, 2) for tensor in given)
        return _error([flex_attention(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)], [dense])
    flex, pull = attend(*given, mask), torch.randn_like(dense)  # type: ignore[call-arg]
    return _error(*([y, *(torch.autograd.grad(y, given, pull.to(y.dtype)) if learns else ())] for y in (flex, dense)))


def _error(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The largest relative error. NaN wins."""
    import torch

    pairs = ((got.detach().double(), wanted.detach().double()) for got, wanted in zip(ours, exact))
    return torch.stack([(got - wanted).norm() / wanted.norm() for got, wanted in pairs]).max().item()
