"""What a run folder says about its run. The run may write to it while it is read."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from oellm.errors import UserError
from oellm.evaluation.records import read_records
from oellm.report.curve import Curve
from oellm.run.allocations import read_allocations
from oellm.run.folder import RunFolder

Record = dict[str, Any]
ScoresByStep = dict[int, dict[str, Any]]

_ROUNDING_SECONDS = 1  # An allocation's start is recorded in whole seconds.
_DRAWN_METRICS = ("loss", "lr", "grad_norm", "tokens_per_second", "mfu")


@dataclass(frozen=True)
class Restart:
    """An allocation that resumed the run, and what the interruption cost. A time of None is unknown."""

    step: int  # Of the checkpoint that it resumed from.
    started: str
    repeated_steps: int
    repeated_seconds: float | None  # From the end of `step` to the last step that was then lost.
    waiting_seconds: float | None  # From there to the restart.
    changed: dict[str, list[Any]]  # By key, the old and the new value.

    @property
    def lost_seconds(self) -> float:
        return (self.repeated_seconds or 0) + (self.waiting_seconds or 0)


class History:
    """All that the report shows of one run."""

    def __init__(self, run: RunFolder, name: str) -> None:
        self.run = run
        self.name = name
        self.status = run.read_status()
        self.allocations = read_allocations(run)
        if not self.allocations and not self.status:
            raise UserError(f"{run.path} holds no run. Name the job.dump_folder of one that has started.")
        self.settings: Record = self.allocations[-1]["settings"] if self.allocations else {}

        self.curves = {key: Curve() for key in _DRAWN_METRICS}
        self.last_step: Record = {}
        self._has_times = False
        self._end_times: dict[int, float] = {}  # Of the steps that the run resumed from.
        evaluations = self._read_metrics()

        records = read_records(run)
        self.samples = [record for record in records if "samples" in record]
        self.validation = _scores_by_name(evaluations, "validation")
        self.benchmarks = _scores_by_name([*evaluations, *records], "benchmarks")
        self.restarts = self._restarts()

    def _read_metrics(self) -> list[Record]:
        """Add the training steps to the curves, and return the lines of validation and benchmarks."""
        resumed_from = {allocation["cursor"]["step"] for allocation in self.allocations}
        evaluations = []
        for line in self.run.read_metrics():
            if "loss" not in line:
                evaluations.append(line)
                continue
            self.last_step = line
            for key, curve in self.curves.items():
                if is_number(line.get(key)):
                    curve.add(line["step"], line[key])
            if "time" in line:
                self._has_times = True
                if line["step"] in resumed_from:
                    self._end_times[line["step"]] = line["time"]
        return evaluations

    def _restarts(self) -> list[Restart]:
        starts = [datetime.fromisoformat(allocation["started"]).timestamp() for allocation in self.allocations]
        last_lost = self._last_lost_steps(starts)
        has_times = self._has_times or bool(last_lost)
        restarts = []
        for previous, allocation in enumerate(self.allocations[1:]):
            step = allocation["cursor"]["step"]
            # Time before the previous allocation's start counts for an earlier restart.
            saved_at = max(starts[previous], self._end_times.get(step, 0))
            lost = last_lost.get(previous, {"step": step, "time": saved_at})
            waiting_seconds = max(0.0, starts[previous + 1] - lost["time"])
            restart = Restart(
                step=step,
                started=allocation["started"],
                repeated_steps=lost["step"] - step,
                repeated_seconds=lost["time"] - saved_at if has_times else None,
                waiting_seconds=waiting_seconds if has_times else None,
                changed=allocation["changed"],
            )
            restarts.append(restart)
        return restarts

    def _last_lost_steps(self, starts: list[float]) -> dict[int, Record]:
        """Return, by the number of an allocation, the line of its last step that had to be trained again."""
        lines = {}
        for line in self.run.read_superseded_metrics():
            if "loss" in line and "time" in line:
                allocation = bisect.bisect_right(starts, line["time"] - _ROUNDING_SECONDS) - 1
                lines[allocation] = line
        return lines

    @property
    def inputs(self) -> Record:
        """The settings, and whatever else decides a run's result."""
        if not self.allocations:
            return {}
        latest = self.allocations[-1]
        versions = {name: latest[name] for name in ("oellm", "torch", "torchtitan")}
        digests = {
            "the plug-in's text": (latest["plugin"] or {}).get("sha256"),
            "oellm's sources": latest["code"]["sha256"],
            "the image": (latest["image"] or {}).get("digest"),
            "the tokenizer": latest["tokenizer"]["digest"],
            **{f'the data "{name}"': source["digest"] for name, source in latest["data"].items()},
        }
        short_digests = {name: digest[:12] for name, digest in digests.items() if digest}
        return {**self.settings, **versions, **short_digests}


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)


def _scores_by_name(lines: list[Record], kind: str) -> dict[str, ScoresByStep]:
    """Return the scores of each validation set or benchmark. Of two results for one step, the later stands.

    Scores on another number of items are not comparable, so they get a curve of their own.
    """
    curves: dict[tuple[str, int | None], ScoresByStep] = {}
    for line in sorted(lines, key=lambda line: line["step"]):
        for name, scores in line.get(kind, {}).items():
            by_step = curves.setdefault((name, scores.get("items")), {})
            by_step[line["step"]] = scores

    curves_per_name = Counter(name for name, _ in curves)
    named = {}
    for (name, items), by_step in curves.items():
        label = name if curves_per_name[name] == 1 else f"{name} ({items:,} items)"
        named[label] = by_step
    return named
