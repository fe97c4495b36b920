"""The universal learning-rate schedule: a warm phase, a main phase and a cooldown."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from oellm.config.idle import settle_idle_key
from oellm.config.job import Job

_LR = "lr_scheduler."
# A job without any key of the schedule warms up for a tenth of its steps, and at most for as long as TorchTitan does.
DEFAULT_WARM_SHARE, DEFAULT_WARM_STEPS = 0.1, 200

# The share of the way that is left at progress p.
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
class Phase:
    name: str
    steps: int
    curve: str
    start: float
    end: float
    reaches_end: bool = True  # At its last step. Otherwise, as in TorchTitan, one step later.

    def rate(self, index: float) -> float:
        if not self.reaches_end:
            progress = index / self.steps
        elif self.steps > 1:
            progress = index / (self.steps - 1)
        else:  # A single step cannot be both ends. A warm phase still starts; a decay still arrives.
            progress = float(self.name != "warm")
        return self.end + (self.start - self.end) * _REMAINING[self.curve](min(progress, 1.0))


@dataclass(frozen=True)
class Schedule:
    phases: tuple[Phase, ...]  # None is empty.
    start: int = 0  # The step after which it begins: not 0 where loaded weights count as a later step.

    def rate_of_step(self, step: int) -> float:
        return self.rate(step - 1 - self.start)

    def rate(self, finished_updates: float) -> float:
        """The rate of the next update. Past the schedule's end, its last value holds.

        A schedule that counts tokens asks between whole numbers.
        """
        index = finished_updates
        for phase in self.phases:
            if index < phase.steps:
                return phase.rate(index)
            index -= phase.steps
        return self.phases[-1].end


def build_schedule(job: Job, start: int = 0) -> Schedule:
    """Writes the default warm-up into `job`, where it applies."""
    total = job[f"{_LR}lr_steps"] or max(1, job["training.steps"] - start)
    _choose_warm_up(job, total)
    warm, main, cooldown = _phase_lengths(job, total)

    keys, peak = job.section("lr_scheduler"), job["optimizer.lr"]
    floor = keys["min_lr_factor"] * peak if keys["lr_min_absolute"] is None else keys["lr_min_absolute"]
    if floor > peak:
        raise job.error(f"{_LR}lr_min_absolute", f"= {floor} is above optimizer.lr = {peak}. Lower it.")
    decays = main > 0 and keys["main_decay_type"] != "const"
    main_end = max(floor, keys["main_decay_ratio"] * peak) if decays else peak
    phases = (
        Phase("warm", warm, keys["warm_type"], _first_rate(job, warm, floor), peak),
        Phase("main", main, keys["main_decay_type"], peak, main_end),
        Phase("cooldown", cooldown, keys["cooldown_type"], main_end, floor, keys["convention"] != "torchtitan"),
    )
    _settle_idle_keys(job, warm, decays, cooldown)
    return Schedule(tuple(phase for phase in phases if phase.steps), start)


def _choose_warm_up(job: Job, total: int) -> None:
    """As a number of steps, so that a longer run has the same past."""
    steps = min(DEFAULT_WARM_STEPS, int(total * DEFAULT_WARM_SHARE))
    named = [name for name in (*job.origins, *job.kept) if name.startswith(_LR) and name != f"{_LR}step_tokens"]
    is_silent = not (named or job.is_titan_oellms or job.is_stock)
    if is_silent and steps > 1:  # A single step would be at the peak already.
        job[f"{_LR}warm_steps"], job[f"{_LR}warm_type"] = steps, "proportional"


def _first_rate(job: Job, warm: int, floor: float) -> float:
    peak = job["optimizer.lr"]
    if job[f"{_LR}warm_direction"] == "down":
        return job[f"{_LR}warm_start_ratio"] * peak
    if job[f"{_LR}warm_type"] == "proportional" and warm:
        return peak / warm
    return floor


def _phase_lengths(job: Job, total: int) -> tuple[int, int, int]:
    warm, cooldown = (_phase_steps(job, phase, total) for phase in ("warm", "cooldown"))
    if job[f"{_LR}convention"] == "torchtitan":
        warm = min(warm, total)
        cooldown = min(cooldown, total - warm)
    if warm + cooldown > total:
        raise job.error(
            f"{_LR}lr_steps" if job[f"{_LR}lr_steps"] else "training.steps",
            f"= {total} is shorter than the warm phase ({warm}) and the cooldown ({cooldown}) together. "
            "Shorten them, or set lr_scheduler.lr_steps to run the start of a longer schedule.",
        )
    return warm, total - warm - cooldown, cooldown


def _phase_steps(job: Job, phase: str, total: int) -> int:
    steps_key, ratio_key = f"{_LR}{phase}_steps", f"{_LR}{phase}_ratio"
    if job[steps_key] and job[ratio_key]:
        raise job.error(steps_key, f"and {ratio_key} are both set. Keep one of them.")

    to_whole = round if job[f"{_LR}convention"] == "torchtitan" else int
    steps = job[steps_key] or to_whole(total * job[ratio_key])
    if not steps:
        job.warn_if_changed(ratio_key, f"in a schedule of only {total} steps")
    return steps


def _settle_idle_keys(job: Job, warm: int, decays: bool, cooldown: int) -> None:
    def idle(name: str, switches: tuple[str, ...], reason: str) -> None:
        if job.wrote(f"{_LR}scheduler_type") and job.wrote(_LR + name):  # Titan-OELLM's tables list such keys.
            job.warn_if_changed(_LR + name, reason)
        else:
            settle_idle_key(job, _LR + name, [_LR + switch for switch in switches], reason)

    warms_up = job[f"{_LR}warm_direction"] == "up"
    if not warm:
        idle("warm_type", ("warm_steps", "warm_ratio"), "without a warm phase")
        idle("warm_direction", ("warm_steps", "warm_ratio"), "without a warm phase")
    if warms_up:
        idle("warm_start_ratio", ("warm_direction",), "on a warm phase that rises")
    if not decays:
        idle("main_decay_ratio", ("main_decay_type",), "without a decaying main phase")
    if not cooldown:
        idle("cooldown_type", ("cooldown_steps", "cooldown_ratio"), "without a cooldown")

    # A floor that the rate never meets still holds, so the run is what was asked for.
    starts_at_floor = warm and warms_up and job[f"{_LR}warm_type"] != "proportional"
    if not (starts_at_floor or decays or cooldown):
        job.warn_if_changed(f"{_LR}lr_min_absolute", "on a rate that never falls")
        job.warn_if_changed(f"{_LR}min_lr_factor", "on a rate that never falls")
    elif job[f"{_LR}lr_min_absolute"] is not None:
        job.warn_if_changed(f"{_LR}min_lr_factor", "beside lr_min_absolute")
