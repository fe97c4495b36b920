"""Keeping matrices, or their rows, at a given norm. A constraint acts around the step of any optimizer.

It works on shards: only sums over rows and matrices travel. A row is one output unit's weights.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from oellm.models.description import ParameterInfo, Role
from oellm.optim.groups import group_of, is_matrix
from oellm.optim.settings import OptimizerError, OptimizerSettings
from oellm.parallel.shards import local, own_region
from oellm.weights.dcp_files import DcpFiles

_RADIUS = "optimizer.radius."
_TINY = 1e-12
_AT_BOUND = 1 - 1e-5  # A row that was shrunk to the bound lies there only to within rounding.
_Tensors = Mapping[str, Tensor]


class Constraint:
    """`optimizer.constraint`. All ranks call its methods together."""

    def __init__(
        self, parameters: _Tensors, described: Mapping[str, ParameterInfo], settings: OptimizerSettings
    ) -> None:
        self._settings = settings
        self._parameters = {}
        for name, parameter in parameters.items():
            is_table = described[name].role in (Role.EMBEDDING, Role.HEAD)
            if is_matrix(name, described[name]) or (is_table and settings.constrain_embeddings):
                self._parameters[name] = parameter
        self._lr_factors = {name: group_of(name, described[name], settings).lr_factor for name in self._parameters}
        self._regions = {name: own_region(parameter) for name, parameter in self._parameters.items()}
        self._radii: dict[str, Tensor] = {}  # Hyperball's: each matrix's norm before its first step.

    def around_step(self, lr: float, should_apply: Tensor) -> contextlib.AbstractContextManager[None]:
        moving = {name: each for name, each in self._parameters.items() if each.grad is not None}
        weights = {name: local(parameter.detach()) for name, parameter in moving.items()}
        if self._settings.constraint == "hyperball":
            return self._hyperball(weights, lr, should_apply)
        gradients = {name: local(each.grad) for name, each in moving.items() if each.grad is not None}
        return self._rows(weights, gradients, should_apply)

    @contextlib.contextmanager
    def _hyperball(self, weights: _Tensors, lr: float, should_apply: Tensor) -> Iterator[None]:
        """Take only the direction of the optimizer's step, go `lr` times the radius, and return to the sphere."""
        if not self._radii:
            self._measure_radii()
        before = {name: weight.clone() for name, weight in weights.items()}
        yield
        for name, weight in weights.items():  # To save memory, each weight holds its own step for a moment.
            weight.sub_(before[name])
        for name, length in self._norms(weights, axes=2).items():
            distance = lr * self._lr_factors[name] * self._own(name, self._radii[name], axes=2)
            weights[name].mul_(distance / length.clamp(min=_TINY)).add_(before[name])
        for name, norm in self._norms(weights, axes=2).items():
            factor = self._own(name, self._radii[name], axes=2) / norm.clamp(min=_TINY)
            weights[name].mul_(torch.where(should_apply, factor, 1.0))

    def _measure_radii(self) -> None:
        squares = ((name, local(each.detach()).square()) for name, each in self._parameters.items())
        self._radii = {name: total.sqrt() for name, total in self._whole_sums(squares, axes=2).items()}
        for name, radius in self._radii.items():
            if not radius.all():
                problem = f'= "hyperball" would keep {name} at zero, where it starts. Give it other initial values.'
                raise OptimizerError("optimizer.constraint", problem)

    @contextlib.contextmanager
    def _rows(self, weights: _Tensors, gradients: _Tensors, should_apply: Tensor) -> Iterator[None]:
        if self._settings.project_gradients:
            self._remove_radial_parts(weights, gradients)
        yield
        for name, norm in self._norms(weights, axes=1).items():
            factor = self._settings.row_norm / norm.clamp(min=_TINY)
            if self._settings.constraint == "bounded_rows":
                factor = factor.clamp(max=1)
            weights[name].mul_(torch.where(should_apply, factor, 1.0))

    def _remove_radial_parts(self, weights: _Tensors, gradients: _Tensors) -> None:
        """Take out of each row's gradient the part along the row. Under a bound, only for rows that are at it."""
        products = self._whole_sums(((name, weights[name] * gradients[name]) for name in weights), axes=1)
        for name, norm in self._norms(weights, axes=1).items():
            radial = self._own(name, products[name], axes=1) / norm.square().clamp(min=_TINY)
            if self._settings.constraint == "bounded_rows":
                radial = radial * (norm >= _AT_BOUND * self._settings.row_norm)
            gradients[name].addcmul_(radial, weights[name], value=-1)

    def _norms(self, shards: _Tensors, axes: int) -> dict[str, Tensor]:
        """The norms over the last `axes` axes of the whole tensors, shaped to broadcast over this rank's shards."""
        sums = self._whole_sums(((name, shard.square()) for name, shard in shards.items()), axes)
        return {name: self._own(name, total, axes).sqrt() for name, total in sums.items()}

    def _own(self, name: str, whole: Tensor, axes: int) -> Tensor:
        return whole[self._regions[name][:-axes]]

    def _whole_sums(self, shards: Iterable[tuple[str, Tensor]], axes: int) -> dict[str, Tensor]:
        """The sums over the last `axes` axes of the whole tensors, which keep those axes at length 1."""
        sums = {}
        by_groups = defaultdict(list)
        for name, shard in shards:
            parameter = self._parameters[name]
            sums[name] = torch.zeros(*parameter.shape[:-axes], *[1] * axes, device=shard.device)
            self._own(name, sums[name], axes).copy_(shard.sum(tuple(range(-axes, 0)), keepdim=True))
            by_groups[_sharding_groups(parameter)].append(name)
        for groups, names in by_groups.items():
            flat = torch.cat([sums[name].flatten() for name in names])
            for group in groups:
                dist.all_reduce(flat, group=group)
            for name, total in zip(names, flat.split([sums[name].numel() for name in names])):
                sums[name] = total.view_as(sums[name])
        return sums

    def entries(self) -> dict[str, Any]:
        """Measuring the radii anew at each resume would let rounding move them."""
        return {_RADIUS + name: radius for name, radius in self._radii.items()}

    def load(self, files: DcpFiles) -> None:
        """A branch that only now takes up Hyperball measures its radii at its first step."""
        if all(_RADIUS + name in files.entries for name in self._parameters):
            for name, parameter in self._parameters.items():
                self._radii[name] = torch.zeros(files.entries[_RADIUS + name].size, device=parameter.device)
            files.load(self.entries(), together=False)


def _sharding_groups(parameter: Tensor) -> tuple[dist.ProcessGroup, ...]:
    if not isinstance(parameter, DTensor):
        return ()
    mesh = parameter.device_mesh
    axes = [axis for axis, placement in enumerate(parameter.placements) if not placement.is_replicate()]
    return tuple(mesh.get_group(axis) for axis in axes if mesh.size(axis) > 1)
