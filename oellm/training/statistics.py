"""`[parameter_logging]`: statistics of each weight, clipped gradient and optimizer state after an update."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oellm.optim.optimizers import Optimizers
from oellm.parallel.collectives import from_every_rank
from oellm.run.heartbeat import beat


@dataclass(frozen=True)
class StatisticsSettings:
    """The keys of `[parameter_logging]`."""

    enabled: bool
    log_interval: int
    log_parameters: bool
    log_gradients: bool
    log_optimizer_states: bool
    include_patterns: Sequence[str]
    exclude_patterns: Sequence[str]


class ParameterStatistics:
    """Computes the statistics, under Titan-OELLM's dashboard tags."""

    def __init__(self, settings: StatisticsSettings, optimizers: Optimizers, is_pipelined: bool) -> None:
        self._settings = settings
        self._optimizers = optimizers
        self._is_pipelined = is_pipelined

    def is_due(self, step: int) -> bool:
        return self._settings.enabled and (step == 1 or step % self._settings.log_interval == 0)

    @torch.no_grad()
    def gather(self) -> dict[str, float]:
        """The values by tag. All ranks call this together, and each holds one whole tensor at a time."""
        tags: dict[str, float] = {}
        for prefix, tensor in self._selected_tensors():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            for name, value in _statistics(whole.float()).items():
                tags[f"{prefix}/{name}"] = value.item()
        beat()
        # Each pipeline stage has parameters of its own, and a whole tensor's state is on one rank.
        if self._is_pipelined or self._optimizers.has_whole_tensors:
            for of_one_rank in from_every_rank(tags):
                tags.update(of_one_rank)
        return tags

    def _selected_tensors(self) -> Iterator[tuple[str, Tensor]]:
        settings = self._settings
        states = self._optimizers.state_by_parameter() if settings.log_optimizer_states else {}
        for name, parameter in self._optimizers.parameters.items():
            if not self._is_selected(name):
                continue
            path = name.replace(".", "/")
            if settings.log_parameters:
                yield f"params/model/{path}", parameter
            if settings.log_gradients and parameter.grad is not None:
                yield f"grads/model/{path}", parameter.grad
            for entry, value in states.get(name, {}).items():
                if isinstance(value, Tensor) and entry != "step":
                    yield f"optimizer/model/{path}/{entry}", value

    def _is_selected(self, name: str) -> bool:
        if any(text in name for text in self._settings.exclude_patterns):
            return False
        included = self._settings.include_patterns
        return not included or any(text in name for text in included)


def _statistics(tensor: Tensor) -> dict[str, Tensor]:
    if tensor.numel() == 1:
        return {"scalar": tensor}
    statistics = {"mean": tensor.mean(), "std": tensor.std()}
    if tensor.ndim > 1:
        statistics["norm"] = tensor.norm()
        statistics["norm_md1"] = tensor.norm(dim=1).mean()
    return statistics
