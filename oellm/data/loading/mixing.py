"""Decides which source gives each sequence of a run, in exact proportions and without any state but a count."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

MAX_PERIOD = 1 << 30  # Products of two such numbers fit in int64.


def whole_weights(weights: Mapping[str, float | Fraction]) -> dict[str, int]:
    """Return the same proportions as integers in lowest terms, read as the typed decimals. Zeros are dropped."""
    exact = {name: Fraction(str(weight)) for name, weight in sorted(weights.items()) if weight > 0}
    total = sum(exact.values())
    scale = min(math.lcm(*((share / total).denominator for share in exact.values())), MAX_PERIOD)
    return {name: max(1, round(share / total * scale)) for name, share in exact.items()}


def _share(sequences: np.ndarray, part: int, whole: int) -> np.ndarray:
    """Return how many of the first `sequences` go to a weight of `part` in `whole`: the exact share, rounded."""
    periods, rest = np.divmod(sequences, whole)
    return periods * part + (rest * part + whole // 2) // whole


def _halves(weights: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    items = list(weights.items())
    return dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])


def _assign(weights: Mapping[str, int], sequences: np.ndarray, which: np.ndarray) -> Iterator[Draw]:
    """Divide the sequences between two halves of the sources, recursively. Each division errs by half a sequence."""
    if not len(sequences):
        return
    if len(weights) == 1:
        (source,) = weights
        yield Draw(source, which, sequences)
        return
    left, right = _halves(weights)
    left_weight = sum(left.values())
    total_weight = sum(weights.values())
    earlier_to_left = _share(sequences, left_weight, total_weight)
    earlier_to_right = sequences - earlier_to_left
    goes_left = _share(sequences + 1, left_weight, total_weight) > earlier_to_left
    yield from _assign(left, earlier_to_left[goes_left], which[goes_left])
    yield from _assign(right, earlier_to_right[~goes_left], which[~goes_left])


def _count(weights: Mapping[str, int], sequences: int) -> dict[str, int]:
    """Return how many of the first `sequences` each source gives, as `_assign` divides them."""
    if len(weights) == 1:
        return dict.fromkeys(weights, sequences)
    left, right = _halves(weights)
    to_left = int(_share(np.array(sequences), sum(left.values()), sum(weights.values())))
    return {**_count(left, to_left), **_count(right, sequences - to_left)}


@dataclass(frozen=True)
class Draw:
    """The sequences that one source contributes to a batch."""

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
        """Return how many sequences each source has given before this one of the run."""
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
    """The sequences of a run from `start` on. `mix` lists (first step, weights), beginning with step 1.

    For each range of steps in `skipped`, its first step passes over as many batches as the range has steps.
    """

    def __init__(
        self,
        start: Cursor,
        mix: Sequence[tuple[int, dict[str, int]]],
        global_batch_size: int,
        skipped: Sequence[range] = (),
    ) -> None:
        self._skipped = [steps for steps in skipped if steps.start > start.step]  # `start` has counted the others.
        self.start = start
        self.global_batch_size = global_batch_size
        self._phases = [start.phase]
        # Of the changes up to the first step, only the last counts.
        weights_from = {max(step, start.step + 1): weights for step, weights in mix}
        for step, weights in weights_from.items():
            if weights != self._phases[-1].weights:
                first = self.sequences_after(step - 1)
                self._phases.append(Phase(first, weights, self._phases[-1].positions_at(first)))

    def sequences_after(self, step: int) -> int:
        skipped_batches = sum(len(steps) for steps in self._skipped if steps.start <= step)
        return self.start.rows + (step - self.start.step + skipped_batches) * self.global_batch_size

    def cursor_after(self, step: int) -> Cursor:
        sequences = self.sequences_after(step)
        # A phase that has given no sequence yet stays out, so that a resumed job may still drop or move it.
        begun = [phase for phase in self._phases if phase.first_row < sequences]
        return Cursor(step, sequences, begun[-1] if begun else self._phases[0])

    def draws(self, sequences: np.ndarray) -> Iterator[Draw]:
        """Yield each source's part of these sequences of the run."""
        phase_of = np.searchsorted([phase.first_row for phase in self._phases], sequences, side="right") - 1
        for number in range(phase_of.min(), phase_of.max() + 1):
            phase = self._phases[number]
            which = np.flatnonzero(phase_of == number)
            for draw in _assign(phase.weights, sequences[which] - phase.first_row, which):
                yield Draw(draw.source, draw.which, draw.sequences + phase.positions.get(draw.source, 0))
