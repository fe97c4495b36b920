"""The largest logit of an attention, from the arguments of its kernel and without ever holding all logits."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

MOST_QUERIES = 2048  # A longer sequence has every nth query looked at, so that the cost grows only with its length.
MOST_LOGITS_AT_ONCE = 1 << 24

# From the positions of some queries, as (queries, 1), and of all keys, as (keys,), to whether each pair attends.
IsVisible = Callable[[Tensor, Tensor], Tensor]


def largest_sdpa_logit(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The parameters are those of `scaled_dot_product_attention`. A mask's biases are not part of a logit."""

    def is_visible(queries: Tensor, keys: Tensor) -> Tensor:
        if attn_mask is None:
            return (queries >= keys) | (not is_causal)
        whole_mask = attn_mask.expand(*attn_mask.shape[:-2], query.shape[-2], key.shape[-2])
        rows = whole_mask[..., queries[:, 0], :]
        if rows.dtype == torch.bool:
            return rows
        return rows > torch.finfo(rows.dtype).min

    return _largest_logit(query, key, scale, is_visible)


def largest_flex_logit(
    query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask, scale: float | None = None, **_: object
) -> Tensor:
    """The parameters are those of `flex_attention`."""
    sequences = torch.arange(query.shape[0], device=query.device).view(-1, 1, 1, 1)
    heads = torch.arange(query.shape[1], device=query.device).view(-1, 1, 1)
    return _largest_logit(query, key, scale, lambda queries, keys: block_mask.mask_mod(sequences, heads, queries, keys))


def _largest_logit(query: Tensor, key: Tensor, scale: float | None, is_visible: IsVisible) -> Tensor:
    """query and key are (..., heads, length, head_dim), and several query heads may share a key head."""
    if scale is None:
        scale = query.shape[-1] ** -0.5
    if query.ndim > 2:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    length = query.shape[-2]
    stride = math.ceil(length / MOST_QUERIES)
    positions = torch.arange((length - 1) % stride, length, stride, device=query.device)  # The last is among them.
    key_positions = torch.arange(key.shape[-2], device=key.device)

    logits_per_query = math.prod(query.shape[:-2]) * key.shape[-2]
    largest = []
    for chunk in positions.split(max(1, MOST_LOGITS_AT_ONCE // logits_per_query)):
        logits = query[..., chunk, :] @ key.mT
        largest.append(logits.masked_fill_(~is_visible(chunk[:, None], key_positions), -math.inf).amax())
    return torch.stack(largest).amax().float() * scale
