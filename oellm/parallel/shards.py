"""Moving between a tensor that ranks share and the part that one of them holds."""

from __future__ import annotations

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_region(tensor: Tensor) -> tuple[slice, ...]:
    """Where `local(tensor)` lies in the whole."""
    size, offset = tuple(tensor.shape), (0,) * tensor.ndim
    if isinstance(tensor, DTensor):
        size, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + length) for start, length in zip(offset, size))


def gather_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """From (rows, length / ranks, ...) to (rows, length, ...), for work of which each rank does a part."""
    whole = DTensor.from_local(x, mesh, [Shard(1)], run_check=False).redistribute(placements=[Replicate()])
    return whole.to_local(grad_placements=[Partial()])


def scatter_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Sum the ranks' parts of the work, and keep this rank's stretch of the sequence."""
    return DTensor.from_local(x, mesh, [Partial()], run_check=False).redistribute(placements=[Shard(1)]).to_local()
