"""Which layer went first in a divergence, by the figures that the run has stored."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

FACTOR = 3  # A figure has left its range at so many times its usual value.
FEWEST_SAMPLES = 3  # For the usual value. The last one before the onset may have left the range already.
_WORDS = {
    "activation": "activation size",
    "attention_logit": "largest attention logit",
    "update": "relative update",
    "gradient": "gradient norm",
}
Line = dict[str, Any]  # Of metrics.jsonl.


@dataclass(frozen=True)
class Departure:
    """A figure of one layer that left its range. status.json stores these fields by name."""

    block: str
    figure: str
    step: int
    before: float
    value: float | None  # None: not finite.

    @property
    def factor(self) -> float:
        return math.inf if self.value is None else self.value / self.before

    def __str__(self) -> str:
        layer = f"Block {self.block}" if self.block.isdigit() else f"The {self.block}"
        value = "a non-finite value" if self.value is None else f"{self.value:.3g}"
        rise = f"rose from {self.before:.3g} to {value} by step {self.step}"
        return f"{layer} went first: its {_WORDS[self.figure]} {rise}."


def first_layer(newest_first: Iterable[Line], onset: int) -> Departure | None:
    """The earliest departure that lasted into the divergence. Of several at one step, the largest."""
    before, after = _samples_around(newest_first, onset)
    if not before:
        return None
    departures = []
    for figure in _WORDS:
        for layer in before[-1]["layers"].get(figure, {}):
            if departure := _departure(figure, layer, before, after):
                departures.append(departure)
    # One layer's trouble reaches the gradients of all layers before it, so a gradient says least about the place.
    return min(departures, key=lambda each: (each.step, each.figure == "gradient", -each.factor), default=None)


def _samples_around(newest_first: Iterable[Line], onset: int) -> tuple[list[Line], list[Line]]:
    """The sampled steps before the onset and from it on. The first half of the run is left out, as all grows there."""
    before: list[Line] = []
    after: list[Line] = []
    for line in newest_first:
        if len(before) >= FEWEST_SAMPLES and line["step"] < onset / 2:
            break
        if "layers" in line and not line.get("skipped"):
            samples = before if line["step"] < onset else after
            samples.append(line)
    return before[::-1], after[::-1]


def _departure(figure: str, layer: str, before: list[Line], after: list[Line]) -> Departure | None:
    def value_in(line: Line) -> float | None:
        return line["layers"].get(figure, {}).get(layer, 0.0)

    def has_left(line: Line) -> bool:
        value = value_in(line)
        return value is None or value > FACTOR * usual

    finite = [value for value in map(value_in, before) if value is not None]
    usual = statistics.median_low(finite or [0.0])
    if usual <= 0:
        return None
    first = None
    for line in (*before, *after):
        if has_left(line):
            first = first or line
        elif line in before:  # It came back while the loss was still sound.
            first = None
    if not first:
        return None
    return Departure(layer, figure, first["step"], usual, value_in(first))
