"""Rotary position embeddings (RoPE), and the ways to stretch them to longer sequences."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from .shape import SLIDING, Shape, yarn_gain


def rotate(x: Tensor, rope: Tensor, neighbours: bool = False) -> Tensor:
    """Rotate x, which is (batch, length, heads, head_dim). Channels beyond the table's width stay as they are.

    Channel i pairs with i + width / 2, or its neighbour. It works in float32, so that compiled and eager code agree.
    """
    cos, sin = rope.unsqueeze(-3).unbind(-2)
    half = rope.shape[-1] // 2
    unrotated = x.shape[-1] - rope.shape[-1]
    precise = x.float()
    if neighbours:
        cos, sin = _with_angles_of_zero(cos[..., half:], sin[..., half:], unrotated // 2)
        first, second = precise.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=-1).flatten(-2).type_as(x)

    # One expression over whole heads: the compiler fuses it with the norm before it, and does not keep its result.
    cos, sin = _with_angles_of_zero(cos, sin, unrotated)
    partners = precise.roll(half, dims=-1)
    if unrotated:  # Then rolling does not bring the second half around to the first.
        is_in_first_half = torch.arange(x.shape[-1], device=x.device) < half
        partners = torch.where(is_in_first_half, precise.roll(-half, dims=-1), partners)
    return (precise * cos + partners * sin).type_as(x)


def _with_angles_of_zero(cos: Tensor, sin: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if not count:
        return cos, sin
    return functional.pad(cos, (0, count), value=1), functional.pad(sin, (0, count))


def rope_table(shape: Shape, length: int) -> Tensor:
    """(length, 2, rotated_width): for each position, what multiplies a channel and what multiplies its partner."""
    frequencies = _frequencies(shape.rope_theta, shape.rotated_width)
    slowed = frequencies / shape.rope_scaling_factor
    gain = 1.0
    if shape.rope_scaling == "linear":
        frequencies = slowed
    elif shape.rope_scaling == "llama3":  # Slow the long waves down, keep the short ones, and blend in between.
        turns = shape.rope_original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - shape.rope_low_freq_factor) / (shape.rope_high_freq_factor - shape.rope_low_freq_factor)
        frequencies = torch.lerp(slowed, frequencies, kept.clamp(0, 1))
    elif shape.rope_scaling == "yarn":  # The same, but the blend is linear in the channel, and attention is sharper.
        frequencies = torch.lerp(frequencies, slowed, _yarn_ramp(shape))
        gain = shape.rope_attention_factor or yarn_gain(shape.rope_scaling_factor)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return gain * _cosines_and_sines(angles)


def dynamic_rope(shape: Shape, positions: Tensor, lengths: Tensor) -> Tensor:
    """What stands in for the table under dynamic scaling, where the base grows with each sequence's length."""
    excess = (lengths / shape.rope_original_max_position_embeddings - 1).clamp(min=0)
    width = shape.rotated_width
    theta = shape.rope_theta * (1 + shape.rope_scaling_factor * excess) ** (width / (width - 2))
    frequencies = _frequencies(theta[:, None, None], width, positions.device)
    return _cosines_and_sines(positions[..., None] * frequencies)


def rope_of_each_block(shape: Shape, rope: Tensor, positions: Tensor) -> list[Tensor]:
    """`rope` is the model's own table at these positions. A block may have the sliding layers' in its place, or none.

    A block without RoPE rotates by the angle 0, so that it shares its compiled graph with the others of its kind.
    """
    by_kind = {}
    if shape.sliding_rope_theta is not None:
        frequencies = _frequencies(shape.sliding_rope_theta, shape.rotated_width, positions.device)
        by_kind[SLIDING] = _cosines_and_sines(positions[..., None] * frequencies)
    ropes = [by_kind.get(kind, rope) for kind in shape.token_mixers]
    if all(shape.has_rope):
        return ropes
    no_rotation = torch.zeros_like(rope)
    no_rotation[..., 0, :] = 1
    return [own if has_rope else no_rotation for own, has_rope in zip(ropes, shape.has_rope)]


def _frequencies(theta: Tensor | float, width: int, device: torch.device | None = None) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


def _cosines_and_sines(angles: Tensor) -> Tensor:
    cos = angles.cos()
    sin = angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)], dim=-2)


def _yarn_ramp(shape: Shape) -> Tensor:
    """For each pair of channels, from 0 where its wave is kept to 1 where it is slowed."""

    def pair_with(turns: float) -> float:
        length = shape.rope_original_max_position_embeddings
        return shape.rotated_width * math.log(length / (2 * math.pi * turns)) / (2 * math.log(shape.rope_theta))

    first = pair_with(shape.rope_beta_fast)
    last = pair_with(shape.rope_beta_slow)
    if shape.rope_truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, shape.rotated_width - 1)
    span = last - first or 1e-3
    return ((torch.arange(shape.rotated_width // 2) - first) / span).clamp(0, 1)
