"""The scores of validation sets or of benchmarks over any number of steps, in bounded memory."""

from __future__ import annotations

from collections import Counter
from typing import Any

from oellm.report.curve import MAX_POINTS

ScoresByStep = dict[int, dict[str, Any]]


class Scores:
    """Collects one kind of evaluation. Of two results for one step, the later stands."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        # Scores on another number of items are not comparable, so they get a curve of their own.
        self._curves: dict[tuple[str, int | None], ScoresByStep] = {}

    def add(self, line: dict[str, Any]) -> None:
        for name, scores in line.get(self._kind, {}).items():
            curve = (name, scores.get("items"))
            by_step = self._curves.setdefault(curve, {})
            by_step[line["step"]] = scores
            if len(by_step) > 2 * MAX_POINTS:
                self._curves[curve] = _thinned(by_step)

    def by_name(self) -> dict[str, ScoresByStep]:
        curves_per_name = Counter(name for name, _ in self._curves)
        named = {}
        for (name, items), by_step in self._curves.items():
            label = name if curves_per_name[name] == 1 else f"{name} ({items:,} items)"
            named[label] = dict(sorted(by_step.items()))
        return named


def _thinned(by_step: ScoresByStep) -> ScoresByStep:
    """Keep the first step, and the last of each of `MAX_POINTS` equal stretches."""
    steps = sorted(by_step)
    first = steps[0]
    stretch = (steps[-1] - first) / MAX_POINTS
    last_of_stretch = {(step - first) // stretch: step for step in steps}
    return {step: by_step[step] for step in (first, *last_of_stretch.values())}
