"""Moving between a tensor that ranks share and the part that one of them holds."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from oellm.models.context import SequenceSplit
from oellm.models.initial_weights import Region, Rule, fill
from oellm.models.layer import local

__all__ = ["TensorParallelSplit", "count_shards", "fill_shards", "gather_sequence", "local", "own_region", "plain_name"]

# What compiling, activation checkpointing and `reporting` insert into a parameter's name.
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_reporting_block.")


def plain_name(name: str) -> str:
    """A parameter's name as it is in the model before any module is wrapped."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def count_shards(tensor: Tensor) -> int:
    """The number of different parts that the ranks hold of a tensor."""
    shards = 1
    if isinstance(tensor, DTensor):
        for axis, placement in enumerate(tensor.placements):
            if not placement.is_replicate():
                shards *= tensor.device_mesh.size(axis)
    return shards


def own_region(tensor: Tensor) -> tuple[slice, ...]:
    """Where `local(tensor)` lies in the whole."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, length) for length in tensor.shape)
    size, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + length) for start, length in zip(offset, size))


@torch.no_grad()
def fill_shards(model: nn.Module, rules: Mapping[str, Rule], seed: int) -> None:
    """Give this rank's part of each parameter its initial value. `rules` come from the model before it was split."""
    for wrapped_name, parameter in model.named_parameters():
        name = plain_name(wrapped_name)
        fill(local(parameter), rules[name], seed, name, Region(tuple(parameter.shape), own_region(parameter)))


def gather_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """From (batch, length / ranks, ...) to (batch, length, ...), for work of which each rank does a part."""
    whole = DTensor.from_local(x, mesh, [Shard(1)], run_check=False).redistribute(placements=[Replicate()])
    return whole.to_local(grad_placements=[Partial()])


class TensorParallelSplit(SequenceSplit):
    """Each rank of the mesh holds one contiguous part of every sequence."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self.index = mesh.get_local_rank()
        self.parts = mesh.size()

    def gather(self, x: Tensor) -> Tensor:
        return gather_sequence(x, self._mesh)

    def sum_and_scatter(self, x: Tensor) -> Tensor:
        addend = DTensor.from_local(x, self._mesh, [Partial()], run_check=False)
        return addend.redistribute(placements=[Shard(1)]).to_local()

    def sum(self, x: Tensor) -> Tensor:
        total = x.detach().clone()
        dist.all_reduce(total, group=self._mesh.get_group())
        return total
