"""Which source gives each row of a run, in exact proportions and in closed form."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

MAX_PERIOD = 1 << 30  # Products of two such numbers fit in int64.


def whole_weights(weights: Mapping[str, float | Fraction]) -> dict[str, int]:
    """The same proportions in lowest terms, read as the decimals that were typed. Zeros are dropped."""
    exact = {name: Fraction(str(weight)) for name, weight in sorted(weights.items()) if weight > 0}
    total = sum(exact.values())
    scale = min(math.lcm(*((share / total).denominator for share in exact.values())), MAX_PERIOD)
    return {name: max(1, round(share / total * scale)) for name, share in exact.items()}


def _share(rows: np.ndarray, part: int, whole: int) -> np.ndarray:
    """How many of the first `rows` rows go to `part`: the exact share, rounded."""
    periods, rest = np.divmod(rows, whole)
    return periods * part + (rest * part + whole // 2) // whole


def _halves(weights: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    items = list(weights.items())
    return dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])


def _deal(weights: Mapping[str, int], rows: np.ndarray, which: np.ndarray) -> Iterator[Draw]:
    """Split the rows between two halves of the sources, again and again. Each split errs by half a row."""
    if not len(rows):
        return
    if len(weights) == 1:
        yield Draw(next(iter(weights)), which, rows)
        return
    left, right = _halves(weights)
    before, after = (_share(n, sum(left.values()), sum(weights.values())) for n in (rows, rows + 1))
    goes_left = after > before
    yield from _deal(left, before[goes_left], which[goes_left])
    yield from _deal(right, (rows - before)[~goes_left], which[~goes_left])


def _count(weights: Mapping[str, int], rows: int) -> dict[str, int]:
    if len(weights) == 1:
        return dict.fromkeys(weights, rows)
    left, right = _halves(weights)
    to_left = int(_share(np.array(rows), sum(left.values()), sum(weights.values())))
    return {**_count(left, to_left), **_count(right, rows - to_left)}


@dataclass(frozen=True)
class Draw:
    source: str
    which: np.ndarray  # Indices into the rows that were asked for.
    rows: np.ndarray  # The source's own row numbers.


@dataclass(frozen=True)
class Phase:
    """A stretch of the run with one set of weights."""

    first_row: int = 0
    weights: dict[str, int] = field(default_factory=dict)
    positions: dict[str, int] = field(default_factory=dict)  # Rows that each source had given before it.

    def positions_at(self, row: int) -> dict[str, int]:
        given = _count(self.weights, row - self.first_row) if self.weights else {}
        return {name: self.positions.get(name, 0) + given.get(name, 0) for name in {**self.positions, **given}}


@dataclass(frozen=True)
class Cursor:
    """The loader's whole state: the rows that finished updates have used, and the mix then in force."""

    step: int = 0
    rows: int = 0
    phase: Phase = field(default_factory=Phase)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Cursor:
        return cls(record["step"], record["rows"], Phase(**record["phase"]))


class Timeline:
    """The rows of a run from `start` on. `mix` lists (first step, weights), beginning with step 1."""

    def __init__(self, start: Cursor, mix: Sequence[tuple[int, dict[str, int]]], global_batch_size: int) -> None:
        self.start, self.global_batch_size = start, global_batch_size
        self._phases = [start.phase]
        current = [weights for step, weights in mix if step <= start.step + 1][-1]
        for step, weights in [(start.step + 1, current), *(m for m in mix if m[0] > start.step + 1)]:
            if weights != self._phases[-1].weights:
                row = self.rows_after(step - 1)
                self._phases.append(Phase(row, weights, self._phases[-1].positions_at(row)))

    def rows_after(self, step: int) -> int:
        return self.start.rows + (step - self.start.step) * self.global_batch_size

    def cursor_after(self, step: int) -> Cursor:
        rows = self.rows_after(step)
        # A phase that has given no row yet stays out, so that a resumed job may still drop or move it.
        return Cursor(step, rows, [self._phases[0], *(p for p in self._phases if p.first_row < rows)][-1])

    def draws(self, rows: np.ndarray) -> Iterator[Draw]:
        phase_of = np.searchsorted([phase.first_row for phase in self._phases], rows, side="right") - 1
        for number in range(phase_of.min(), phase_of.max() + 1):
            phase, which = self._phases[number], np.flatnonzero(phase_of == number)
            for draw in _deal(phase.weights, rows[which] - phase.first_row, which):
                yield Draw(draw.source, draw.which, draw.rows + phase.positions.get(draw.source, 0))
