"""Where each token stands in its document: rotary embeddings, and the mask that keeps documents apart."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from oellm.models.cache import KeyValueCache
from oellm.models.shape import Shape


@dataclass(frozen=True)
class Context:
    """What every block gets beside the residual stream."""

    positions: Tensor  # (rows or 1, length), from 0 in each document.
    rope: Tensor  # (rows or 1, length, 2, head_dim)
    mask: Tensor | BlockMask | None  # None: plainly causal.
    is_target: Tensor  # (rows, this rank's part of the length). False for padding and for labels left out.
    cache: KeyValueCache | None = None  # While sampling.


def rope_table(shape: Shape, length: int) -> Tensor:
    """(length, 2, head_dim): what multiplies each channel, and what multiplies its partner half a head away."""
    frequencies = 1.0 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2, dtype=torch.float32) / shape.head_dim)
    if shape.rope_scaling_factor != 1:
        # Llama 3's rule: slow the long waves down, keep the short ones, and blend in between.
        turns = shape.rope_original_max_position_embeddings * frequencies / (2 * math.pi)
        low, high = shape.rope_low_freq_factor, shape.rope_high_freq_factor
        frequencies = torch.lerp(
            frequencies / shape.rope_scaling_factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1)
        )
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)], dim=1)


def rotate(x: Tensor, rope: Tensor, neighbours: bool = False) -> Tensor:
    """Rotate channel i with i + head_dim / 2, or with its neighbour. In float32, so that compiled and eager agree.

    x is (rows, length, heads, head_dim).
    """
    cos, sin = rope.unsqueeze(-3).unbind(-2)
    wide, half = x.float(), x.shape[-1] // 2
    if not neighbours:  # One expression over whole heads, which the compiler fuses with the norm, in both passes.
        return (wide * cos + wide.roll(half, dims=-1) * sin).type_as(x)
    (first, second), cos, sin = wide.unflatten(-1, (-1, 2)).unbind(-1), cos[..., half:], sin[..., half:]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=-1).flatten(-2).type_as(x)


def dense_document_mask(positions: Tensor) -> Tensor:
    """(rows, 1, queries, keys): a token sees as far back as its position says."""
    index = torch.arange(positions.shape[1], device=positions.device)
    distance = index[:, None] - index
    return ((distance >= 0) & (distance <= positions[:, :, None]))[:, None]


def block_document_mask(positions: Tensor) -> BlockMask:
    """The same for FlexAttention, which skips the blocks that are all masked."""

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key <= positions[row, query])

    rows, length = positions.shape
    create = _compiled_create_block_mask() if positions.is_cuda else create_block_mask
    return create(is_visible, rows, None, length, length, device=positions.device)


@functools.cache
def _compiled_create_block_mask() -> Callable[..., BlockMask]:
    return torch.compile(create_block_mask)
