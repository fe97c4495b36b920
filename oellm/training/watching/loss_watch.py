"""Telling a divergence from a spike, from noise and from a change of data, by the losses alone.

The *level* is the median of the latest losses. The *best* is a mean loss that the run has reached or beaten in about
a tenth of its steps, so one easy document does not set it. The level is *far above* the best once it has lost a good
share of what the model had learnt, and the run has diverged once it stays there without coming down.
"""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from oellm.errors import RunError

WINDOW = 20  # The losses of which the level is the median. Fewer give no verdict.
LAST_LOSSES = 5  # The level lags, so the start of a rise and the end of a run are judged by these too.

# The best is one of the lowest means of stretches of steps. A stretch is a fiftieth of the steps so far.
SHORTEST_STRETCH = 10
STRETCHES_IN_A_RUN = 50
LOWEST_STRETCHES = 5
STRETCHES_FOR_EACH_LOWEST = 6  # In a young run, whose loss falls fast, fewer than five of them count.

# The margin, by which the level may exceed the best.
LEAST_MARGIN = 0.5
SHARE_OF_LEARNT = 0.2  # Of the way from the best back to guessing.
SHARE_WHILE_SETTLING = 0.5  # The same while trained weights are warmed up again.
SOUND_SHARE_OF_MARGIN = 0.25  # Up to here, nothing has begun.

RECOVERING = 0.85  # A level is coming down if half the patience shrinks its excess to this share.
SPIKE_NOISES = 4  # A single loss is a spike if it exceeds the level by a small rise and so many times the noise.
STRETCHES_OF_NOISE = 4


class Diverged(RunError):
    """The run must end at `step`. The message says what was seen, and `post_mortem` adds the rest."""

    def __init__(self, message: str, step: int, is_finite: bool = False, tensor: str | None = None) -> None:
        super().__init__(message)
        self.step = step
        self.is_finite = is_finite
        self.tensor = tensor  # The first that is not finite, if that is known already.


@dataclass(frozen=True)
class WatchSettings:
    stop_on_divergence: bool
    divergence_patience: int | None
    steps: int
    vocab_size: int
    settles_until: int  # The last step of the warm-up, if the run started from trained weights. Otherwise 0.

    @property
    def patience(self) -> int:
        return self.divergence_patience or min(max(self.steps // 50, 100), 1000)


@dataclass
class _History:
    """The losses since the data last changed. Checkpoints store these fields by name."""

    data: str
    first_loss: float
    steps: int = 0
    recent: list[float] = field(default_factory=list)
    noise: float = 0.0  # The usual difference between one loss and the next.
    stretch_sum: float = 0.0
    stretch_steps: int = 0
    stretches: int = 0
    lowest_means: list[float] = field(default_factory=list)  # In rising order.
    is_settling: bool = False  # In a new warm-up, or in a rise that the data changed in. A new history follows it.
    steps_far_above: int = 0  # It rises by 1 in a step whose level is far above the best, and falls by 1 in any other.
    looks: int = 0  # How often `_has_lost_patience` has looked at the level during this rise.
    earlier_excess: float = 0.0  # Of the level over the best, at the last look.


class LossWatch:
    """Gets each step's loss in turn, on the host. Its verdict does not depend on when the run logs or is resumed."""

    def __init__(self, settings: WatchSettings, data_of: Callable[[int], str], state: Mapping[str, Any]) -> None:
        """`data_of` describes the data of a step. `state` is a checkpoint's, or that of `new_state`."""
        self._settings = settings
        self._data_of = data_of
        self._guessing = math.log(settings.vocab_size)
        self.onset: int = state["onset"]  # The step after the last sound loss. If the run diverges, it began here.
        self._history = _History(**copy.deepcopy(state["history"])) if state["history"] else None

    @staticmethod
    def new_state(first_step: int) -> dict[str, Any]:
        return {"onset": first_step, "history": None}

    def state(self) -> dict[str, Any]:
        return {"onset": self.onset, "history": asdict(self._history) if self._history else None}

    @property
    def sound_step(self) -> int:
        """The last step whose weights are known to be sound. A loss tells of the weights of the step before."""
        return self.onset - 2

    @property
    def best(self) -> float | None:
        return self._best(self._history) if self._history else None

    @property
    def level(self) -> float | None:
        return statistics.median(self._history.recent) if self._history else None

    def add(self, step: int, loss: float) -> bool:
        """Take a step's finite loss, and return whether it is part of a spike."""
        history = self._history_for(step, loss, self._data_of(step))
        history.steps += 1
        history.recent = [*history.recent, loss][-WINDOW:]
        level = statistics.median(history.recent)
        best = self._best(history)
        margin = self._margin(history)
        small_rise = SOUND_SHARE_OF_MARGIN * margin

        is_far_above = level > best + margin + history.noise
        latest = statistics.fmean(history.recent[-LAST_LOSSES:])
        is_sound = max(level, latest, loss) <= best + small_rise + history.noise
        if is_sound:
            self.onset = step + 1
            history.steps_far_above = 0
        if is_far_above:
            history.steps_far_above += 1
        else:
            history.steps_far_above = max(history.steps_far_above - 1, 0)
            _add_to_stretch(history, loss)
        if not history.steps_far_above:
            history.looks = 0
        if not history.steps_far_above and history.stretch_steps == 0:
            _update_noise(history, largest=2 * margin)

        is_jump = history.stretches > 0 and loss > level + small_rise + SPIKE_NOISES * history.noise
        is_new_low = loss < best  # In a steep fall the level lags so much that it lies far above the best.
        return (is_far_above and not is_new_low) or is_jump

    def require_no_divergence(self, step: int) -> None:
        """Raise `Diverged` if the run must end at this step, whose loss was the last to be added."""
        history = self._history
        if not history or len(history.recent) < WINDOW:
            return
        best = self._best(history)
        level = statistics.median(history.recent)
        limit = best + self._margin(history) + history.noise
        found = None
        if level > limit and self._has_lost_patience(history, level - best):
            found = f"has stayed far above its best of {best:.3f} for {history.steps_far_above} steps"
        elif step == self._settings.steps:
            level = statistics.median(history.recent[-LAST_LOSSES:])
            if level > limit + 2 * history.noise:
                found = f"ends far above its best of {best:.3f}"
        if found and self._settings.stop_on_divergence:
            message = (
                f"Training diverged: the loss began to rise at step {self.onset} and {found}. "
                f"It is {level:.3f} at step {step}."
            )
            raise Diverged(message, step, is_finite=True)

    def _has_lost_patience(self, history: _History, excess: float) -> bool:
        """The level is looked at after each half of the patience. One that is coming down gets another half."""
        half = self._settings.patience / 2
        if history.steps_far_above < (history.looks + 1) * half:
            return False
        history.looks += 1
        is_recovering = excess < RECOVERING * history.earlier_excess
        history.earlier_excess = excess
        return history.looks >= 2 and not is_recovering

    def _history_for(self, step: int, loss: float, data: str) -> _History:
        """Losses on other data say nothing of these, nor do those before a new warm-up. But neither ends a rise."""
        history = self._history
        is_warming = step <= self._settings.settles_until
        if history:
            has_other_data = data != history.data
            has_settled = history.is_settling and not is_warming
            if not has_other_data and not has_settled:
                return history
            if history.steps_far_above:
                history.data = data
                history.is_settling = True
                return history
        self._history = _History(data, first_loss=loss, is_settling=is_warming)
        return self._history

    def _best(self, history: _History) -> float:
        untrained = max(self._guessing, history.first_loss)
        if not history.lowest_means:
            return untrained
        place = min(history.stretches // STRETCHES_FOR_EACH_LOWEST, LOWEST_STRETCHES - 1)
        return min(history.lowest_means[place], untrained)

    def _margin(self, history: _History) -> float:
        share = SHARE_WHILE_SETTLING if history.is_settling else SHARE_OF_LEARNT
        # Some initial weights start far worse than guessing, and there the loss is as much less steady.
        return max(LEAST_MARGIN, share * abs(self._guessing - self._best(history)))


def _add_to_stretch(history: _History, loss: float) -> None:
    history.stretch_sum += loss
    history.stretch_steps += 1
    if history.stretch_steps < max(SHORTEST_STRETCH, history.steps // STRETCHES_IN_A_RUN):
        return
    mean = history.stretch_sum / history.stretch_steps
    history.lowest_means = sorted([*history.lowest_means, mean])[:LOWEST_STRETCHES]
    history.stretches += 1
    history.stretch_sum = 0.0
    history.stretch_steps = 0


def _update_noise(history: _History, largest: float) -> None:
    """A running mean over stretches. No difference counts as more than `largest`, or a spike would hide the next."""
    losses = history.recent
    latest = statistics.fmean(min(abs(later - earlier), largest) for earlier, later in zip(losses, losses[1:]))
    history.noise += (latest - history.noise) / min(history.stretches, STRETCHES_OF_NOISE)
