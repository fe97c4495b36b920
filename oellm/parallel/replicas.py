"""The ranks of one pipeline stage as replicas: sets of ranks that each hold all of the stage's weights once."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Replicas:
    """`Replicas()` is one rank by itself. Ranks at the same position of two replicas hold the same shards."""

    stages: int = 1
    count: int = 1
    ranks_each: int = 1
    rank: int = 0
    inside: dist.ProcessGroup | None = None  # The ranks of this rank's replica.
    across: dist.ProcessGroup | None = None  # The ranks at this rank's position.

    @classmethod
    def connect(cls, stages: int, count: int, timeout: timedelta | None = None) -> Replicas:
        """All ranks call this together. They are in the meshes' order: by stage, then by replica."""
        ranks = np.arange(dist.get_world_size()).reshape(stages, count, -1)
        ranks_each = ranks.shape[-1]
        inside = _own_group(ranks.reshape(-1, ranks_each).tolist(), timeout)
        across = _own_group(ranks.swapaxes(1, 2).reshape(-1, count).tolist(), timeout)
        return cls(stages, count, ranks_each, dist.get_rank(), inside, across)

    @property
    def index(self) -> int:
        return self.rank // self.ranks_each % self.count

    @property
    def position(self) -> int:
        return self.rank % self.ranks_each

    def regions(self, tensor: Tensor) -> dict[int, Region]:
        """What each position holds of a tensor. One whose shard is empty is left out."""
        if not isinstance(tensor, DTensor):
            return dict.fromkeys(range(self.ranks_each), tuple(slice(0, length) for length in tensor.shape))
        first_rank = self.rank - self.position
        ranks = range(first_rank, first_rank + self.ranks_each)
        return _regions(tensor.shape, tensor.device_mesh, tensor.placements, ranks)


def _own_group(groups: list[list[int]], timeout: timedelta | None) -> dist.ProcessGroup | None:
    if len(groups[0]) == 1:
        return None
    if len(groups) == 1:
        return dist.group.WORLD
    own, _ = dist.new_subgroups_by_enumeration(groups, timeout=timeout)
    return own


@functools.cache
def _regions(size: torch.Size, mesh: DeviceMesh, placements: tuple[Placement, ...], ranks: range) -> dict[int, Region]:
    coordinates = {int(rank): list(coordinate) for coordinate, rank in np.ndenumerate(np.array(mesh.mesh.tolist()))}
    regions = {}
    for position, rank in enumerate(ranks):
        shard, offset = _compute_local_shape_and_global_offset(size, mesh.shape, coordinates[rank], placements)
        if all(shard):
            regions[position] = tuple(slice(start, start + length) for start, length in zip(offset, shard))
    return regions
