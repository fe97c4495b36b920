"""The guard, which skips the update of a bad step, and fails a run that diverges or learns nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oellm.errors import RunError
from oellm.run.checkpoint_folder import Progress
from oellm.training.watching.loss_watch import Diverged

MOST_NON_FINITE_IN_A_ROW = 10
MOST_WITHOUT_GRADIENT_IN_A_ROW = 10


@dataclass(frozen=True)
class GuardSettings:
    """Keys of `[training]`, and whether a plug-in may be at fault."""

    skip_spikes: bool
    spike_sigmas: float
    spike_window: int
    steps: int
    has_plugin: bool


class Guard:
    def __init__(self, settings: GuardSettings, device: torch.device, start: Progress) -> None:
        self._settings = settings
        self._first_step = start.cursor.step + 1
        self._non_finite_in_a_row = start.guard.get("non_finite_in_a_row", 0)
        self._without_gradient_in_a_row = start.guard.get("without_gradient_in_a_row", 0)
        self._was_all_finite = torch.ones((), dtype=torch.bool, device=device)
        recent = []
        if settings.skip_spikes:
            recent = start.guard.get("recent", [])[-settings.spike_window :]
        unknown = [[math.nan, math.nan]] * (settings.spike_window - len(recent))
        # (window, 2): the last finite losses and gradient norms, with NaN for steps that have not happened.
        self._recent = torch.tensor(unknown + recent, dtype=torch.float64, device=device)

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps, so that a resumed run skips the same steps."""
        return {
            "recent": [[loss, norm] for loss, norm in self._recent.tolist() if not math.isnan(loss)],
            "non_finite_in_a_row": self._non_finite_in_a_row,
            "without_gradient_in_a_row": self._without_gradient_in_a_row,
        }

    def allows_update(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Whether this step's update applies. The answer stays on the device, so the host does not wait for it."""
        current = torch.stack([loss, grad_norm])
        is_finite = current.isfinite().all()
        if not self._settings.skip_spikes:
            # The run fails when the host hears of this. Until then the weights stay those that it must trace.
            self._was_all_finite = self._was_all_finite & is_finite
            return self._was_all_finite
        recent = self._recent
        mean = recent.nanmean(dim=0)
        deviation = (recent - mean).square().nanmean(dim=0).sqrt()
        knows_half_a_window = recent[len(recent) // 2, 0].isfinite()
        is_spike = (current > mean + self._settings.spike_sigmas * deviation).any() & knows_half_a_window
        # A spike enters the window too. Otherwise a lasting change, such as a new mix, would be skipped for ever.
        self._recent = torch.where(is_finite, torch.cat([recent[1:], current[None]]), recent)
        return is_finite & ~is_spike

    def review(self, step: int, loss: float, grad_norm: float, targets: float) -> None:
        """Raise if the run must end. Called on the host for each step in turn, before any later checkpoint."""
        self._require_finite(step, loss, grad_norm)
        self._require_gradient(step, loss, grad_norm, targets)

    def _require_finite(self, step: int, loss: float, grad_norm: float) -> None:
        if math.isfinite(loss + grad_norm):
            self._non_finite_in_a_row = 0
            return
        self._non_finite_in_a_row += 1
        if not self._settings.skip_spikes:
            remark = "With training.skip_spikes, a run skips a few such steps"
        elif self._non_finite_in_a_row > MOST_NON_FINITE_IN_A_ROW:
            remark = f"{self._non_finite_in_a_row} steps in a row were not finite"
        else:
            return
        raise Diverged(
            f"Training diverged at step {step}: the loss is {loss:.4g} and the gradient norm {grad_norm:.4g}. "
            f"That update was not applied, and no checkpoint holds it. {remark}.",
            step,
        )

    def _require_gradient(self, step: int, loss: float, grad_norm: float, targets: float) -> None:
        has_learnt_all = targets > 0 and loss == 0
        if grad_norm != 0 or has_learnt_all:
            self._without_gradient_in_a_row = 0
            return
        self._without_gradient_in_a_row += 1
        in_a_row = self._without_gradient_in_a_row
        has_had_none = in_a_row > step - self._first_step  # In any step of this allocation.
        ends_without_any = step == self._settings.steps and has_had_none
        if in_a_row <= MOST_WITHOUT_GRADIENT_IN_A_ROW and not ends_without_any:
            return
        if not targets:
            cause = "The batches hold no token to predict."
        elif self._settings.has_plugin:
            cause = "Check the plug-in for a factor of zero, or a function that saturates."
        else:
            cause = "The weights may have collapsed: try a lower optimizer.lr."
        raise RunError(f"Every gradient was zero in the {in_a_row} step(s) up to {step}, so nothing is learnt. {cause}")
