"""Run rows through a model, on one device or split over the ranks of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oellm.data.loader import IGNORED

# A batch ends early at a row that would be more than this share of padding, once it has this share of its tokens.
MOST_PADDING, LEAST_FILLING = 0.1, 0.125


class Request(NamedTuple):
    """How likely are the last `scored` of these tokens, after those before them?"""

    tokens: np.ndarray
    scored: int


@dataclass(frozen=True)
class Scorer:
    """All ranks make the same calls, and the same number of passes, because each pass has collectives."""

    # Inputs, labels and positions (None: plainly causal) to `oellm.models.scores`, of shape (rows, length, 3).
    forward: Callable[[np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]
    rank: int = 0  # Among the ranks that read different rows.
    ranks: int = 1
    total: Callable[[np.ndarray], np.ndarray] = lambda own: own  # The sum over those ranks.
    length_multiple: int = 1
    fixed_size: tuple[int, int] | None = None  # A pipeline takes batches of one size only.

    def own_share(self, count: int) -> Iterator[int | None]:
        """This rank's turns at `count` batches. None: it has no batch, and makes a pass over padding."""
        for first in range(0, count, self.ranks):
            yield first + self.rank if first + self.rank < count else None

    def likelihoods(
        self, requests: Sequence[Request], batch_tokens: int, advance: Callable[[int], None] = lambda tokens: None
    ) -> np.ndarray:
        """For each request, the log-probability, and 1 if greedy decoding would give those tokens."""
        batches, results = list(self._batches(requests, batch_tokens)), np.zeros((len(requests), 2))
        for number in self.own_share(len(batches)):
            members = [] if number is None else batches[number]
            longest = len(requests[members[0]].tokens) - 1 if members else 1
            size = self.fixed_size or (max(len(members), 1), longest + -longest % self.length_multiple)
            inputs, labels = np.zeros(size, np.int64), np.full(size, IGNORED, np.int64)
            for row, (tokens, scored) in enumerate(requests[member] for member in members):
                end = len(tokens) - 1
                inputs[row, :end], labels[row, end - scored : end] = tokens[:-1], tokens[end + 1 - scored :]
            sums = self.forward(inputs, labels, None).sum(axis=1, dtype=np.float64)
            for row, member in enumerate(members):
                results[member] = -sums[row, 0], sums[row, 1] == requests[member].scored
            advance(sum(len(requests[member].tokens) for member in members))
        return self.total(results)

    def _batches(self, requests: Sequence[Request], batch_tokens: int) -> Iterator[list[int]]:
        """The longest first: neighbours need little padding, and a lack of memory shows at once."""
        lengths = [len(request.tokens) - 1 for request in requests]
        batch: list[int] = []
        for number in sorted(range(len(requests)), key=lambda number: -lengths[number]):
            if batch and self._is_full(len(batch), lengths[batch[0]], lengths[number], batch_tokens):
                yield batch
                batch = []
            batch.append(number)
        if batch:
            yield batch

    def _is_full(self, rows: int, width: int, next_length: int, batch_tokens: int) -> bool:
        if self.fixed_size:
            return rows == self.fixed_size[0]
        is_worth_a_pass = rows * width >= LEAST_FILLING * batch_tokens
        return (rows + 1) * width > batch_tokens or (is_worth_a_pass and next_length < (1 - MOST_PADDING) * width)
