"""Move the values of a `Pairing` from our parameters to the tensors of Transformers, and back."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from oellm.models.shape import Shape
from oellm.weights.pairings import Pairing


def as_theirs(pairing: Pairing, ours: Mapping[str, Tensor], shape: Shape) -> dict[str, Tensor]:
    """Return their tensors by name, from those of the pairing's parameters."""
    parts = [ours[name] for name in pairing.ours]
    tensor = parts[0]
    if pairing.is_expert:  # safetensors refuses tensors that share their memory.
        return {name: expert.clone() for name, expert in zip(pairing.theirs, tensor)}
    if len(parts) > 1:
        tensor = torch.cat([part.unflatten(0, (pairing.groups, -1)) for part in parts], dim=1).flatten(0, 1)
    if pairing.is_reordered:
        tensor = _reordered(tensor, shape, pairs=(-1, 2))
    if pairing.offset:
        tensor = tensor - pairing.offset
    return dict.fromkeys(pairing.theirs, tensor.contiguous())


def as_ours(pairing: Pairing, name: str, theirs: Tensor, shape: Shape) -> Tensor:
    """Return the parameter `name`, from the pairing's one tensor of theirs."""
    if len(pairing.ours) > 1:
        rows_in_a_group = [size[0] // pairing.groups for size in pairing.ours.values()]
        parts = theirs.unflatten(0, (pairing.groups, -1)).split(rows_in_a_group, dim=1)
        return parts[list(pairing.ours).index(name)].flatten(0, 1)
    if pairing.is_reordered:
        return _reordered(theirs, shape, pairs=(2, -1))
    if pairing.offset:
        return theirs.float() + pairing.offset  # In bfloat16 the sum would lose most of their digits.
    return theirs


def _reordered(tensor: Tensor, shape: Shape, pairs: tuple[int, int]) -> Tensor:
    """Convert each head's rotated rows between RoPE's two layouts.

    `pairs` is their present layout: (-1, 2) if neighbouring channels rotate together, and (2, -1) if two halves do.
    """
    heads = tensor.unflatten(0, (-1, shape.head_dim))
    rotated = heads[:, : shape.rotated_width].unflatten(1, pairs).transpose(1, 2).flatten(1, 2)
    return torch.cat([rotated, heads[:, shape.rotated_width :]], dim=1).flatten(0, 1)
