"""Muon on sharded weights. It orthogonalizes whole matrices: doing that to each shard would be another optimizer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from oellm.parallel.shards import local, own_region

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients, as in `torch.optim.Muon`.


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iterations on the last two axes, after which every singular value is near 1."""
    a, b, c = _NEWTON_SCHULZ
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices  # The Gram matrix of the shorter side is cheaper.
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if is_tall else x


class Muon(torch.optim.Optimizer):
    """Muon for matrices and stacks of matrices, as plain tensors or DTensors.

    Updates are scaled to AdamW's size (Liu et al., 2025), so both share one learning rate and one weight decay.
    """

    found_inf: Tensor  # Set it before each step. As for fused AdamW, a step changes nothing where it is 1.

    def __init__(self, groups: list[dict[str, Any]], momentum: float, ns_steps: int, dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self._momentum = momentum
        self._ns_steps = ns_steps
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr = group["lr"] * (1 - self.found_inf)
            for parameters in _by_shape_and_sharding(group["params"]):
                scale = 0.2 * math.sqrt(max(parameters[0].shape[-2:]))
                for parameter, update in zip(parameters, self._updates(parameters)):
                    local(parameter).mul_(1 - lr * group["weight_decay"])
                    local(parameter).addcmul_(update.float(), lr, value=-scale)

    def _direction(self, parameter: Any) -> Tensor:
        """Advance the momentum, and return this rank's shard of the Nesterov direction."""
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter.grad)
        momentum = local(state["momentum_buffer"])
        # In a skipped step the momentum stands in for the gradient, and so stays as it is.
        gradient = torch.where(self.found_inf == 0, local(parameter.grad), momentum)
        momentum.lerp_(gradient, 1 - self._momentum)
        return gradient.lerp_(momentum, self._momentum).to(self._dtype)

    def _updates(self, parameters: list[Any]) -> Iterator[Tensor]:
        """This rank's shard of each update. The parameters have one shape and one sharding."""
        first = parameters[0]
        mesh_axes = _mesh_axes_that_split_matrix(first)
        if not mesh_axes:
            for parameter in parameters:
                yield orthogonalize(self._direction(parameter), self._ns_steps)
        elif len(mesh_axes) == 1 and first.ndim == 2 and first.placements[mesh_axes[0]] == Shard(0):  # FSDP alone.
            group = first.device_mesh.get_group(mesh_axes[0])
            for start in range(0, len(parameters), group.size()):
                yield from self._one_matrix_per_rank(parameters[start : start + group.size()], group)
        else:
            for parameter in parameters:
                yield self._on_every_rank(parameter)

    def _one_matrix_per_rank(self, parameters: list[Tensor], group: dist.ProcessGroup) -> Tensor:
        """Rank i receives every shard of matrix i, orthogonalizes it, and sends the shards back."""
        rows, columns = parameters[0].shape
        own_shard = local(parameters[0])
        own_rows = len(own_shard)  # The last ranks may have fewer rows, and pad them.
        # (matrix, row of this rank's shard, column)
        shards = own_shard.new_zeros(group.size(), math.ceil(rows / group.size()), columns, dtype=self._dtype)
        for shard, parameter in zip(shards, parameters):
            shard[:own_rows] = self._direction(parameter)
        received = torch.empty_like(shards)  # (sending rank, row of its shard, column)
        dist.all_to_all_single(received, shards, group=group)
        if group.rank() < len(parameters):
            matrix = received.flatten(0, 1)[:rows]
            matrix.copy_(orthogonalize(matrix, self._ns_steps))
        dist.all_to_all_single(shards, received, group=group)
        return shards[:, :own_rows]

    def _on_every_rank(self, parameter: DTensor) -> Tensor:
        """Gather the matrix on each rank that has a shard of it. A stack of experts stays split between its ranks."""
        direction = DTensor.from_local(
            self._direction(parameter),
            parameter.device_mesh,
            parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )
        placements = list(parameter.placements)
        for axis in _mesh_axes_that_split_matrix(parameter):
            placements[axis] = Replicate()
        whole = direction.redistribute(placements=placements).to_local()
        *_, own_rows, own_columns = own_region(parameter)
        return orthogonalize(whole, self._ns_steps)[..., own_rows, own_columns]


def _by_shape_and_sharding(parameters: list[Tensor]) -> list[list[Tensor]]:
    """The parameters that have a gradient, in lists whose members can be exchanged in one collective."""
    alike = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            placements = parameter.placements if isinstance(parameter, DTensor) else None
            alike[parameter.shape, placements].append(parameter)
    return list(alike.values())


def _mesh_axes_that_split_matrix(parameter: Tensor) -> list[int]:
    """The axes of the device mesh that split the matrix itself, and not merely a stack of matrices."""
    if not isinstance(parameter, DTensor):
        return []
    axes = []
    for axis, placement in enumerate(parameter.placements):
        split_dim = getattr(placement, "dim", None)  # Of `Shard`, and of FSDP's strided shards.
        if split_dim is not None and split_dim >= parameter.ndim - 2 and parameter.device_mesh.size(axis) > 1:
            axes.append(axis)
    return axes
