"""The optimiser's side of a run: rates come from the job, and only the moments from a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from oellm.training.schedule import Schedule


class Rates:
    """Stands where TorchTitan expects its schedulers. It has no state: the rate is a function of the step."""

    def __init__(self, optimizers: Iterable[Optimizer], schedule: Schedule) -> None:
        self._optimizers, self._schedule = list(optimizers), schedule

    def prepare(self, step: int) -> float:
        rate = self._schedule.rate(step - 1)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
        return rate


class Moments:
    """What a checkpoint keeps of the optimisers. Without their settings, a changed one takes effect on resume."""

    def __init__(self, optimizers: Any) -> None:
        self._optimizers = optimizers

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._optimizers.state_dict().items() if key.startswith("state.")}

    def load_state_dict(self, moments: dict[str, Any]) -> None:
        self._optimizers.load_state_dict({**self._optimizers.state_dict(), **moments})
