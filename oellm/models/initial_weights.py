"""Initial weights that depend on the seed and a parameter's name, and on no rank count or device."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

# Each block of rows has a stream of its own, so a rank draws only the blocks that its shard touches.
BLOCK_VALUES = 1 << 18
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")


@dataclass(frozen=True)
class Normal:
    std: float
    cut_at_stds: float | None = None


def plain_name(name: str) -> str:
    """A parameter's name without what compiling and activation checkpointing insert."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


@torch.no_grad()
def fill(parameter: Tensor, rule: Normal | float, seed: int, name: str) -> None:
    local, offset = parameter, (0,) * parameter.ndim
    if isinstance(parameter, DTensor):
        local = parameter.to_local()
        _, offset = compute_local_shape_and_global_offset(parameter.shape, parameter.device_mesh, parameter.placements)
    if not isinstance(rule, Normal):
        local.fill_(rule)
        return
    if not local.numel():
        return
    block_rows = max(1, BLOCK_VALUES // math.prod(parameter.shape[1:]))
    own_columns = tuple(slice(start, start + size) for start, size in zip(offset[1:], local.shape[1:]))
    first, end = offset[0], offset[0] + len(local)
    for start in range(first - first % block_rows, end, block_rows):
        shape = (min(block_rows, len(parameter) - start), *parameter.shape[1:])
        block = _draw(rule, shape, f"{seed}/{name}/{start}")
        low, high = max(start, first), min(start + block_rows, end)
        local[low - first : high - first] = torch.from_numpy(block[(slice(low - start, high - start), *own_columns)])


def _draw(rule: Normal, shape: tuple[int, ...], key: str) -> np.ndarray:
    generator = np.random.Generator(np.random.PCG64(int(hashlib.sha256(key.encode()).hexdigest(), 16)))
    values = generator.standard_normal(math.prod(shape), np.float32)
    if rule.cut_at_stds:
        outside = np.flatnonzero(np.abs(values) > rule.cut_at_stds)
        while len(outside):
            values[outside] = generator.standard_normal(len(outside), np.float32)
            outside = outside[np.abs(values[outside]) > rule.cut_at_stds]
    return (values * np.float32(rule.std)).reshape(shape)
