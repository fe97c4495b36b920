"""The learning-rate schedule: a warm phase, a main phase and a cooldown."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

# For each curve, the share of the way from a phase's start to its end that is left at progress p.
_REMAINING: dict[str, Callable[[float], float]] = {
    "const": lambda p: 0.0,
    "linear": lambda p: 1 - p,
    "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2,
    "sqrt": lambda p: math.sqrt(1 - p),
    "1-sqrt": lambda p: 1 - math.sqrt(p),
    "proportional": lambda p: 1 - p,
    "exp": lambda p: (1 - p) ** 2,
}


@dataclass(frozen=True)
class ScheduleSettings:
    """The schedule's length and peak, and the keys of `[lr_scheduler]`."""

    steps: int
    peak: float
    convention: str
    warm_steps: int
    warm_ratio: float
    warm_type: str
    warm_direction: str
    warm_start_ratio: float
    main_decay_type: str
    main_decay_ratio: float
    cooldown_steps: int
    cooldown_ratio: float
    cooldown_type: str
    min_lr_factor: float
    lr_min_absolute: float | None

    @property
    def counts_as_torchtitan(self) -> bool:
        return self.convention == "torchtitan"

    def steps_of_share(self, share: float) -> int:
        if self.counts_as_torchtitan:
            return round(self.steps * share)
        return int(self.steps * share)

    @property
    def warm_length(self) -> int:
        length = self.warm_steps or self.steps_of_share(self.warm_ratio)
        if self.counts_as_torchtitan:
            return min(length, self.steps)
        return length

    @property
    def cooldown_length(self) -> int:
        length = self.cooldown_steps or self.steps_of_share(self.cooldown_ratio)
        if self.counts_as_torchtitan:
            return min(length, self.steps - self.warm_length)
        return length

    @property
    def main_length(self) -> int:
        return self.steps - self.warm_length - self.cooldown_length

    @property
    def main_decays(self) -> bool:
        return self.main_length > 0 and self.main_decay_type != "const"

    @property
    def floor(self) -> float:
        if self.lr_min_absolute is None:
            return self.min_lr_factor * self.peak
        return self.lr_min_absolute


@dataclass(frozen=True)
class Phase:
    """A number of steps in which the learning rate follows one curve, from `start` to `end`."""

    name: str
    steps: int
    curve: str
    start: float
    end: float
    reaches_end: bool = True  # At its last step. Otherwise, as in TorchTitan, one step later.

    def lr_at(self, index: float) -> float:
        if not self.reaches_end:
            progress = index / self.steps
        elif self.steps > 1:
            progress = index / (self.steps - 1)
        elif self.name == "warm":  # A single step cannot be both ends. A warm phase still starts,
            progress = 0.0
        else:  # and a decay still arrives.
            progress = 1.0
        return self.end + (self.start - self.end) * _REMAINING[self.curve](min(progress, 1.0))


@dataclass(frozen=True)
class Schedule:
    phases: tuple[Phase, ...]  # Each has at least one step.

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    def lr_at(self, finished_updates: float) -> float:
        """Return the learning rate of the next update. Past the schedule's end, its last value holds.

        A schedule that counts tokens is asked between whole numbers.
        """
        index = finished_updates
        for phase in self.phases:
            if index < phase.steps:
                return phase.lr_at(index)
            index -= phase.steps
        return self.phases[-1].end


def build_schedule(settings: ScheduleSettings) -> Schedule:
    main_end = settings.peak
    if settings.main_decays:
        main_end = max(settings.floor, settings.main_decay_ratio * settings.peak)
    warm = Phase("warm", settings.warm_length, settings.warm_type, _first_lr(settings), settings.peak)
    main = Phase("main", settings.main_length, settings.main_decay_type, settings.peak, main_end)
    reaches_end = not settings.counts_as_torchtitan
    cooldown = Phase(
        "cooldown", settings.cooldown_length, settings.cooldown_type, main_end, settings.floor, reaches_end
    )
    return Schedule(tuple(phase for phase in (warm, main, cooldown) if phase.steps))


def _first_lr(settings: ScheduleSettings) -> float:
    if settings.warm_direction == "down":
        return settings.warm_start_ratio * settings.peak
    if settings.warm_type == "proportional" and settings.warm_length:
        return settings.peak / settings.warm_length
    return settings.floor


@dataclass(frozen=True)
class LearningRates:
    """A schedule, laid over the steps of a run from where it starts or resumes."""

    schedule: Schedule
    start_step: int  # Training begins after this step,
    start_position: float  # and by then this many steps of the schedule are over.
    pace: float  # Steps of the schedule for each update. It is 1 unless the batch has changed under a token budget.

    def at_step(self, step: int) -> float:
        position = self.start_position + (step - self.start_step) * self.pace
        return self.schedule.lr_at(max(position - 1, 0))

    @property
    def last_warm_step(self) -> int:
        """The run's last step of the warm phase. Without that phase, it lies before the schedule's first step."""
        warm_steps = sum(phase.steps for phase in self.schedule.phases if phase.name == "warm")
        return self.start_step + math.floor((warm_steps - self.start_position) / self.pace)

    def last_step_before(self, phase_name: str) -> int | None:
        """Return the run's last step before that phase, or None if the schedule lacks it."""
        position = 0
        for phase in self.schedule.phases:
            if phase.name == phase_name:
                return self.start_step + math.floor((position - self.start_position) / self.pace)
            position += phase.steps
        return None
