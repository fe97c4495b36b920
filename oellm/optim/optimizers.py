"""The optimiser's side of a run: settings come from the job, and only the moments from a checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from oellm.config.job import Job
from oellm.errors import UserError
from oellm.models.initial_weights import plain_name
from oellm.optim import optimizer_state
from oellm.optim.groups import settings_of, suits_muon
from oellm.optim.muon import Muon
from oellm.optim.optimizer_state import PluginState
from oellm.parallel.shards import local
from oellm.plugin_loading.plugin_file import Plugin
from oellm.weights.dcp_files import DcpFiles


class Optimizers:
    """Stands where TorchTitan expects its container."""

    def __init__(self, parts: Sequence[nn.Module], job: Job, plugin: Plugin | None) -> None:
        self._job, self._after_step = job, lambda: None
        self.parameters = {
            plain_name(name): parameter
            for part in parts
            for name, parameter in part.named_parameters()
            if parameter.requires_grad
        }
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in self.parameters.items()}
        self._plugin_state: PluginState | None = None
        if plugin and job["optimizer.name"] == "plugin":
            self._optimizers = self._of_plugin(plugin)
            self._plugin_state = PluginState(self._optimizers, self.parameters)
        else:
            self._optimizers = self._built_in()

    def _groups(self, names: Sequence[str]) -> list[dict[str, Any]]:
        members = defaultdict(list)
        for name in names:
            parameter = self.parameters[name]
            members[settings_of(self._job, name, parameter.shape), getattr(parameter, "device_mesh", None)].append(name)
        return [
            {
                "params": [self.parameters[name] for name in group],
                "names": group,
                "lr": self._job["optimizer.lr"] * factor,
                "lr_factor": factor,
                "weight_decay": decay,
            }
            for ((factor, decay), _), group in members.items()
        ]

    def _built_in(self) -> list[Optimizer]:
        keys = self._job.section("optimizer")
        hidden = [name for name, p in self.parameters.items() if keys["name"] == "Muon" and suits_muon(name, p.shape)]
        optimizers: list[Optimizer] = []
        if hidden:
            dtype = getattr(torch, self._job["training.mixed_precision_param"])
            optimizers.append(Muon(self._groups(hidden), keys["muon_momentum"], keys["muon_ns_steps"], dtype))
        if groups := self._groups([name for name in self.parameters if name not in hidden]):
            kernel = {way: keys["implementation"] == way for way in ("fused", "foreach")}
            adam = torch.optim.Adam if keys["name"] == "Adam" else torch.optim.AdamW
            optimizers.append(adam(groups, betas=(keys["beta1"], keys["beta2"]), eps=keys["eps"], **kernel))
        return optimizers

    def _of_plugin(self, plugin: Plugin) -> list[Optimizer]:
        with plugin.blamed():
            built = plugin.get("build_optimizer")(self._groups(list(self.parameters)), self._job)
            optimizers = list(built) if isinstance(built, (list, tuple)) else [built]
            if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
                raise UserError("build_optimizer must return a torch optimiser, or a list of them.")
            served = {parameter for optimizer in optimizers for parameter in _members(optimizer)}
            if left_out := [name for name, parameter in self.parameters.items() if parameter not in served]:
                raise UserError(f"build_optimizer leaves out {left_out[0]}.")
        return optimizers

    def register_step_post_hook(self, hook: Callable[[], None]) -> None:
        self._after_step = hook

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def squared_norm_share(self, stage_ranks: int) -> Tensor | float:
        """Summed over all ranks, this is the square of the whole gradient's norm."""
        by_copies = defaultdict(list)
        for gradient in self._gradients():
            by_copies[stage_ranks // _shards(gradient)].append(local(gradient))
        norms = {copies: torch.stack(torch._foreach_norm(gradients)) for copies, gradients in by_copies.items()}
        return sum(each.double().square().sum() / copies for copies, each in norms.items())

    def step(self, rate: float, gradient_factor: Tensor, applies: Tensor) -> None:
        """Where `applies` is false, neither the weights nor the moments change."""
        with torch.no_grad():
            if gradients := [local(gradient) for gradient in self._gradients()]:
                torch._foreach_mul_(gradients, gradient_factor.float())
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("lr_factor", 1.0)
            if isinstance(optimizer, Muon) or getattr(optimizer, "_step_supports_amp_scaling", False):
                optimizer.found_inf = (~applies).float()  # type: ignore[attr-defined]
                optimizer.step()
            elif applies:  # The host waits for the device here.
                optimizer.step()
        self._after_step()

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    def moments(self) -> dict[str, Any]:
        """By TorchTitan's keys. Without the optimisers' settings, a changed one takes effect on resume."""
        return {
            f"optimizer.state.{self._names[parameter]}.{key}": value
            for optimizer in self._optimizers
            for parameter, state in optimizer.state.items()
            if parameter in self._names
            for key, value in state.items()
        }

    def saved_state(self) -> dict[str, Any]:
        """All ranks call this together, and the next too."""
        return self._plugin_state.entries() if self._plugin_state else self.moments()

    def load_state(self, files: DcpFiles) -> None:
        if self._plugin_state and any(key.startswith(optimizer_state.PREFIX) for key in files.entries):
            self._plugin_state.load(files)
        else:
            moments = self._empty_moments(files.entries)
            files.load(moments, together=True)
            self._load_moments(moments)

    def _empty_moments(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Room for this rank's part of the moments that a checkpoint's metadata lists."""
        moments: dict[str, Any] = {}
        for key, entry in stored.items():
            if (parameter := self.parameters.get(_owner(key))) is None:
                continue
            moments[key] = None
            if isinstance(entry, TensorStorageMetadata):
                like = parameter if entry.size == parameter.shape else torch.empty(entry.size)
                moments[key] = torch.zeros_like(like, dtype=entry.properties.dtype)
        return moments

    def _load_moments(self, moments: Mapping[str, Any]) -> None:
        states: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in moments.items():
            states[_owner(key)][key.rpartition(".")[2]] = value
        for optimizer in self._optimizers:
            names = [self._names[parameter] for parameter in _members(optimizer)]
            state = {index: states[name] for index, name in enumerate(names) if name in states}
            optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _members(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _owner(key: str) -> str:
    return key.removeprefix("optimizer.state.").rpartition(".")[0] if key.startswith("optimizer.state.") else ""


def _shards(tensor: Tensor) -> int:
    shards = 1
    if isinstance(tensor, DTensor):
        for axis, placement in enumerate(tensor.placements):
            shards *= 1 if placement.is_replicate() else tensor.device_mesh.size(axis)
    return shards
