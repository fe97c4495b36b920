"""Muon on sharded weights. Orthogonalising needs a whole matrix: doing it to each shard is another optimiser."""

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

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients, as in `torch.optim.Muon`.


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """Newton-Schulz on the last two axes: every singular value ends near 1."""
    (a, b, c), is_tall = _QUINTIC, matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if is_tall else x


class Muon(torch.optim.Optimizer):
    """Updates are scaled to AdamW's size (Liu et al., 2025), so both share one rate and one weight decay."""

    found_inf: Tensor  # As for fused AdamW: where it is 1, a step changes nothing.

    def __init__(self, groups: list[dict[str, Any]], momentum: float, ns_steps: int, dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self._momentum, self._ns_steps, self._dtype = momentum, ns_steps, dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        applies = 1 - self.found_inf
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    alike[parameter.shape, getattr(parameter, "placements", None)].append(parameter)
            for (size, _), parameters in alike.items():
                rate = group["lr"] * applies
                for parameter, update in zip(parameters, self._updates(parameters)):
                    local(parameter).mul_(1 - rate * group["weight_decay"])
                    local(parameter).addcmul_(update.float(), rate, value=-0.2 * math.sqrt(max(size[-2:])))

    def _direction(self, parameter: Tensor) -> Tensor:
        """This rank's part of the Nesterov momentum, which it advances."""
        if "momentum_buffer" not in self.state[parameter]:
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter.grad)  # type: ignore[arg-type]
        momentum = local(self.state[parameter]["momentum_buffer"])
        gradient = torch.where(self.found_inf == 0, local(parameter.grad), momentum)  # type: ignore[arg-type]
        momentum.lerp_(gradient, 1 - self._momentum)
        return gradient.lerp_(momentum, self._momentum).to(self._dtype)

    def _updates(self, parameters: list[Any]) -> Iterator[Tensor]:
        """This rank's part of each update. The parameters have one size and one sharding."""
        first = parameters[0]
        mesh = first.device_mesh if isinstance(first, DTensor) else None
        cuts = [axis for axis in range(mesh.ndim) if _cuts_matrix(first, axis)] if mesh else []
        if not cuts:
            yield from (orthogonalise(self._direction(parameter), self._ns_steps) for parameter in parameters)
        elif mesh and len(cuts) == 1 and first.ndim == 2 and first.placements[cuts[0]] == Shard(0):
            ranks = mesh.size(cuts[0])
            for start in range(0, len(parameters), ranks):
                yield from self._one_each(parameters[start : start + ranks], mesh.get_group(cuts[0]))
        else:
            yield from map(self._gathered, parameters)

    def _one_each(self, parameters: list[Tensor], group: dist.ProcessGroup) -> Tensor:
        """Rank i gets every shard of matrix i, works on it alone, and sends the shards back."""
        (rows, columns), own = parameters[0].shape, local(parameters[0])
        shards = own.new_zeros(group.size(), math.ceil(rows / group.size()), columns, dtype=self._dtype)
        for shard, parameter in zip(shards, parameters):
            shard[: len(own)] = self._direction(parameter)
        dist.all_to_all_single(whole := torch.empty_like(shards), shards, group=group)
        if group.rank() < len(parameters):
            matrix = whole.flatten(0, 1)[:rows]
            matrix.copy_(orthogonalise(matrix, self._ns_steps))
        dist.all_to_all_single(shards, whole, group=group)
        return shards[:, : len(own)]

    def _gathered(self, parameter: DTensor) -> Tensor:
        """For any sharding, at the price that ranks repeat each other's work. Experts stay with their ranks."""
        mesh, region = parameter.device_mesh, own_region(parameter)
        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        direction = DTensor.from_local(self._direction(parameter), mesh, parameter.placements, **layout)  # type: ignore[arg-type]
        kept = [Replicate() if _cuts_matrix(parameter, axis) else p for axis, p in enumerate(parameter.placements)]
        whole = direction.redistribute(placements=kept).to_local()
        return orthogonalise(whole, self._ns_steps)[..., region[-2], region[-1]]


def _cuts_matrix(parameter: DTensor, axis: int) -> bool:
    """Whether this axis of the mesh splits a matrix, and not merely a stack of them."""
    split = getattr(parameter.placements[axis], "dim", None)
    return split is not None and split >= parameter.ndim - 2 and parameter.device_mesh.size(axis) > 1
