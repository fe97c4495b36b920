"""Run rows through a model, on one device or split over the ranks of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oellm.data.loading.loader import IGNORED

# A batch ends early at a row that would be more than this share of padding, once it has this share of its tokens.
MOST_PADDING, LEAST_FILLING = 0.1, 0.125


class Request(NamedTuple):
    """How likely are the last `scored` of these tokens, after those before them?"""

    tokens: np.ndarray
    scored: int


@dataclass(frozen=True)
class Scorer:
    """All ranks make the same calls, and the same number of passes, because each pass has collectives."""

    # Inputs, labels and positions (None: plainly causal) to `oellm.loss.scores`, of shape (rows, length, 3).
    forward: Callable[[np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]
    rank: int = 0  # Among the ranks that read different rows.
    ranks: int = 1
    total: Callable[[np.ndarray], np.ndarray] = lambda own: own  # The sum over those ranks.
    length_multiple: int = 1
    fixed_size: tuple[int, int] | None = None  # A pipeline takes batches of one size only.
    # Inputs, the last position of each row, and (rows, endings) labels for it, to scores of shape (rows, endings, 3).
    forward_at_ends: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None = None

    def own_share(self, count: int) -> Iterator[int | None]:
        """This rank's turns at `count` batches. None: it has no batch, and makes a pass over padding."""
        for first in range(0, count, self.ranks):
            yield first + self.rank if first + self.rank < count else None

    def likelihoods(
        self, requests: Sequence[Request], batch_tokens: int, advance: Callable[[int], None] = lambda tokens: None
    ) -> np.ndarray:
        """For each request, the log-probability, and 1 if greedy decoding would give those tokens."""
        results, (alone, groups) = np.zeros((len(requests), 2)), self._by_pass(requests)
        for members in self._own_batches([requests[number] for number in alone], batch_tokens):
            batch = [alone[member] for member in members]
            results[batch] = self._score([requests[number] for number in batch])
            advance(sum(len(requests[number].tokens) for number in batch))
        for members in self._own_batches([requests[group[0]] for group in groups], batch_tokens):
            batch = [number for member in members for number in groups[member]]
            results[batch] = self._score_endings([[requests[n] for n in groups[member]] for member in members])
            advance(sum(len(requests[number].tokens) for number in batch))
        return self.total(results)

    def _by_pass(self, requests: Sequence[Request]) -> tuple[list[int], list[list[int]]]:
        """The requests that need a row each; and groups that share one, as they differ in their one scored token."""
        groups: dict[bytes | int, list[int]] = {}
        for number, (tokens, scored) in enumerate(requests):
            may_share = self.forward_at_ends and scored == 1
            groups.setdefault(tokens[:-1].tobytes() if may_share else number, []).append(number)
        return [group[0] for group in groups.values() if len(group) == 1], [g for g in groups.values() if len(g) > 1]

    def _inputs(self, batch: Sequence[Request]) -> np.ndarray:
        longest = len(batch[0].tokens) - 1 if batch else 1
        inputs = np.zeros(self.fixed_size or (max(len(batch), 1), longest + -longest % self.length_multiple), np.int64)
        for row, (tokens, _) in enumerate(batch):
            inputs[row, : len(tokens) - 1] = tokens[:-1]
        return inputs

    def _score(self, batch: Sequence[Request]) -> np.ndarray:
        inputs = self._inputs(batch)
        labels = np.full_like(inputs, IGNORED)
        for row, (tokens, scored) in enumerate(batch):
            labels[row, len(tokens) - 1 - scored : len(tokens) - 1] = tokens[len(tokens) - scored :]
        sums = self.forward(inputs, labels, None).sum(axis=1, dtype=np.float64)[: len(batch)]
        return np.stack([-sums[:, 0], sums[:, 1] == [request.scored for request in batch]], axis=1)

    def _score_endings(self, groups: Sequence[Sequence[Request]]) -> np.ndarray:
        assert self.forward_at_ends and self.ranks == 1
        labels = np.full((len(groups), max(map(len, groups))), IGNORED, np.int64)
        for row, group in enumerate(groups):
            labels[row, : len(group)] = [request.tokens[-1] for request in group]
        firsts = [group[0] for group in groups]
        ends = np.array([len(request.tokens) - 2 for request in firsts])
        return self.forward_at_ends(self._inputs(firsts), ends, labels)[labels != IGNORED][:, :2] * [-1, 1]

    def _own_batches(self, requests: Sequence[Request], batch_tokens: int) -> Iterator[list[int]]:
        batches = list(self._batches(requests, batch_tokens))
        return ([] if number is None else batches[number] for number in self.own_share(len(batches)))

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
