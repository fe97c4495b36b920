"""Initial weights that depend on the seed and a parameter's name, and on no rank count or device."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Union

import numpy as np
import torch
from torch import Tensor

from oellm.parallel.shards import local, own_region

# Each block of rows has a stream of its own, so a rank draws only the blocks that its shard touches.
BLOCK_VALUES = 1 << 16
BLOCKS_AT_ONCE = 128
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")


@dataclass(frozen=True)
class Normal:
    std: float
    cut_at_stds: float | None = None


# A distribution, a constant, or a function that returns the whole tensor and draws no random numbers.
Rule = Union[Normal, float, Callable[[], Tensor]]


def plain_name(name: str) -> str:
    """A parameter's name without what compiling and activation checkpointing insert."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


@torch.no_grad()
def fill(parameter: Tensor, rule: Rule, seed: int, name: str) -> None:
    own, region = local(parameter), own_region(parameter)
    if not own.numel():
        return
    if isinstance(rule, Normal):
        _fill_normal(own, region, tuple(parameter.shape), rule, f"{seed}/{name}")
    elif callable(rule):
        own.copy_(rule()[region])
    else:
        own.fill_(rule)


def _fill_normal(own: Tensor, region: tuple[slice, ...], size: tuple[int, ...], rule: Normal, key: str) -> None:
    first, end = region[0].start, region[0].stop
    if len(size) > 2 and math.prod(size[1:]) > BLOCK_VALUES:  # A rank may hold a few rows of each of many experts.
        for index in range(first, end):
            _fill_normal(own[index - first], region[1:], size[1:], rule, f"{key}/{index}")
        return
    block_rows = max(1, BLOCK_VALUES // math.prod(size[1:]))

    def part(start: int) -> np.ndarray:
        block = _draw(rule, (min(block_rows, size[0] - start), *size[1:]), f"{key}/{start}")
        return block[(slice(max(first - start, 0), end - start), *region[1:])]

    starts = range(first - first % block_rows, end, block_rows)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for index in range(0, len(starts), BLOCKS_AT_ONCE):
            values = np.concatenate(list(threads.map(part, starts[index : index + BLOCKS_AT_ONCE])))
            own[max(starts[index] - first, 0) :][: len(values)].copy_(torch.from_numpy(values))


def _draw(rule: Normal, shape: tuple[int, ...], key: str) -> np.ndarray:
    generator = np.random.Generator(np.random.PCG64(int(hashlib.sha256(key.encode()).hexdigest(), 16)))
    values = generator.standard_normal(math.prod(shape), np.float32)
    if rule.cut_at_stds:
        outside = np.flatnonzero(np.abs(values) > rule.cut_at_stds)
        while len(outside):
            values[outside] = generator.standard_normal(len(outside), np.float32)
            outside = outside[np.abs(values[outside]) > rule.cut_at_stds]
    return (values * np.float32(rule.std)).reshape(shape)
