"""Calling a plug-in's `build_optimizer`, whose parameters are DTensors on any number of ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from oellm.config.job import Job
from oellm.errors import UserError
from oellm.plugin_loading.plugin_file import Plugin


@dataclass(frozen=True)
class PluginBuilder:
    """A plug-in, with the job that its `build_optimizer` receives."""

    plugin: Plugin
    job: Job

    def build(self, groups: list[dict[str, Any]]) -> list[Optimizer]:
        # Noted first, since the plug-in may edit the groups.
        names = {parameter: name for group in groups for parameter, name in zip(group["params"], group["names"])}
        with self.plugin.blamed():
            built = self.plugin.get("build_optimizer")(groups, self.job)
            optimizers = list(built) if isinstance(built, (list, tuple)) else [built]
            if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
                raise UserError("build_optimizer must return a torch optimizer, or a list of them.")
            served = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
            for parameter, name in names.items():
                if parameter not in served:
                    raise UserError(f"build_optimizer leaves out {name}.")
        return optimizers


class DTensorViews:
    """The parameters as DTensors. A plain one becomes a DTensor on a mesh of one rank, over the same memory.

    So a plug-in's optimizer runs the same code on one rank as on many. Its state also shows which tensors follow a
    parameter's sharding, and without that a checkpoint of one rank could not be resumed on several.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._plain = {name: parameter for name, parameter in parameters.items() if not isinstance(parameter, DTensor)}
        self.parameters = dict(parameters)
        if self._plain:
            device = next(iter(self._plain.values())).device
            this_rank = dist.new_group([dist.get_rank()], use_local_synchronization=True)
            self._mesh = DeviceMesh.from_group(this_rank, device.type)
        for name, parameter in self._plain.items():
            self.parameters[name] = nn.Parameter(self._view(parameter))

    def share_gradients(self) -> None:
        """Give each view its parameter's gradient, before a step."""
        for name, parameter in self._plain.items():
            self.parameters[name].grad = None if parameter.grad is None else self._view(parameter.grad)

    def _view(self, tensor: Tensor) -> DTensor:
        placement = Shard(0) if tensor.ndim else Replicate()  # As under FSDP, which has no scalars.
        return DTensor.from_local(tensor.detach(), self._mesh, [placement])


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
