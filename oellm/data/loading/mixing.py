"""Which source gives each sequence of a run, in exact proportions and in closed form."""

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


def _share(sequences: np.ndarray, part: int, whole: int) -> np.ndarray:
    """How many of the first `sequences` sequences go to `part`: the exact share, rounded."""
    periods, rest = np.divmod(sequences, whole)
    return periods * part + (rest * part + whole // 2) // whole


def _halves(weights: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    items = list(weights.items())
    return dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])


def _deal(weights: Mapping[str, int], sequences: np.ndarray, which: np.ndarray) -> Iterator[Draw]:
    """Split the sequences between two halves of the sources, again and again. Each split errs by half a sequence."""
    if not len(sequences):
        return
    if len(weights) == 1:
        yield Draw(next(iter(weights)), which, sequences)
        return
    left, right = _halves(weights)
    before, after = (_share(n, sum(left.values()), sum(weights.values())) for n in (sequences, sequences + 1))
    goes_left = after > before
    yield from _deal(left, before[goes_left], which[goes_left])
    yield from _deal(right, (sequences - before)[~goes_left], which[~goes_left])


def _count(weights: Mapping[str, int], sequences: int) -> dict[str, int]:
    if len(weights) == 1:
        return dict.fromkeys(weights, sequences)
    left, right = _halves(weights)
    to_left = int(_share(np.array(sequences), sum(left.values()), sum(weights.values())))
    return {**_count(left, to_left), **_count(right, sequences - to_left)}


@dataclass(frozen=True)
class Draw:
    source: str
    which: np.ndarray  # Indices into the sequences that were asked for.
    sequences: np.ndarray  # The source's own sequence numbers.


@dataclass(frozen=True)
class Phase:
    """A stretch of the run with one set of weights."""

    first_row: int = 0  # Its first sequence. Checkpoints store these fields by name.
    weights: dict[str, int] = field(default_factory=dict)
    positions: dict[str, int] = field(default_factory=dict)  # Sequences that each source had given before it.

    def positions_at(self, sequence: int) -> dict[str, int]:
        given = _count(self.weights, sequence - self.first_row) if self.weights else {}
        return {name: self.positions.get(name, 0) + given.get(name, 0) for name in {**self.positions, **given}}


@dataclass(frozen=True)
class Cursor:
    """The loader's whole state: the sequences that finished updates have used, and the mix then in force."""

    step: int = 0
    rows: int = 0  # Sequences. Checkpoints store these fields by name.
    phase: Phase = field(default_factory=Phase)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Cursor:
        return cls(record["step"], record["rows"], Phase(**record["phase"]))


class Timeline:
    """The sequences of a run from `start` on. `mix` lists (first step, weights), beginning with step 1."""

    def __init__(self, start: Cursor, mix: Sequence[tuple[int, dict[str, int]]], global_batch_size: int) -> None:
        self.start, self.global_batch_size = start, global_batch_size
        self._phases = [start.phase]
        current = [weights for step, weights in mix if step <= start.step + 1][-1]
        for step, weights in [(start.step + 1, current), *(m for m in mix if m[0] > start.step + 1)]:
            if weights != self._phases[-1].weights:
                sequence = self.sequences_after(step - 1)
                self._phases.append(Phase(sequence, weights, self._phases[-1].positions_at(sequence)))

    def sequences_after(self, step: int) -> int:
        return self.start.rows + (step - self.start.step) * self.global_batch_size

    def cursor_after(self, step: int) -> Cursor:
        sequences = self.sequences_after(step)
        # A phase that has given no sequence yet stays out, so that a resumed job may still drop or move it.
        return Cursor(step, sequences, [self._phases[0], *(p for p in self._phases if p.first_row < sequences)][-1])

    def draws(self, sequences: np.ndarray) -> Iterator[Draw]:
        phase_of = np.searchsorted([phase.first_row for phase in self._phases], sequences, side="right") - 1
        for number in range(phase_of.min(), phase_of.max() + 1):
            phase, which = self._phases[number], np.flatnonzero(phase_of == number)
            for draw in _deal(phase.weights, sequences[which] - phase.first_row, which):
                yield Draw(draw.source, draw.which, draw.sequences + phase.positions.get(draw.source, 0))
