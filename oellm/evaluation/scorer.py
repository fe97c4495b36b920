"""Score sequences with a model, on one device or split over the ranks of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oellm.data.loading.loader import IGNORED

# A batch ends early, before a sequence of which more than the share MAX_PADDING would be padding.
# It does so only once it holds the share MIN_FILL of the tokens that it may have.
MAX_PADDING = 0.1
MIN_FILL = 0.125


class Request(NamedTuple):
    """A question to the model: how likely are the last `scored` of these tokens, after those before them?"""

    tokens: np.ndarray
    scored: int

    @property
    def input_length(self) -> int:
        """The last token is only a label."""
        return len(self.tokens) - 1


@dataclass(frozen=True)
class Scorer:
    """A model's forward pass, and this rank's place among the ranks that share the work.

    A forward pass has collectives, so all ranks make the same calls and run the same number of batches.
    """

    # From inputs, labels and positions (None: plainly causal) to `oellm.loss.scores`, of shape (batch, length, 3).
    forward: Callable[[np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]
    rank: int = 0  # Among the data-parallel ranks.
    ranks: int = 1
    total: Callable[[np.ndarray], np.ndarray] = lambda own: own  # The sum over those ranks.
    length_multiple: int = 1
    fixed_size: tuple[int, int] | None = None  # A pipeline takes batches of one (batch, length) only.

    def own_share(self, count: int) -> Iterator[int | None]:
        """Yield this rank's numbers among `count` batches. None: it has no batch left, and runs padding."""
        for first in range(0, count, self.ranks):
            number = first + self.rank
            yield number if number < count else None

    def likelihoods(
        self, requests: Sequence[Request], batch_tokens: int, advance: Callable[[int], object] = lambda tokens: None
    ) -> np.ndarray:
        """Return (requests, 2): each log-probability, and 1 where greedy decoding would give those tokens."""
        results = np.zeros((len(requests), 2))
        batches = self._batches(requests, batch_tokens)
        for number in self.own_share(len(batches)):
            indices = [] if number is None else batches[number]
            batch = [requests[index] for index in indices]
            results[indices] = self._score(batch)
            advance(sum(len(request.tokens) for request in batch))
        return self.total(results)

    def _score(self, batch: Sequence[Request]) -> np.ndarray:
        inputs = np.zeros(self._padded_size(batch), np.int64)
        labels = np.full_like(inputs, IGNORED)
        for index, request in enumerate(batch):
            end = request.input_length
            inputs[index, :end] = request.tokens[:-1]
            labels[index, end - request.scored : end] = request.tokens[-request.scored :]
        sums = self.forward(inputs, labels, None).sum(axis=1, dtype=np.float64)[: len(batch)]
        losses, correct_tokens, _ = sums.T
        log_probabilities = -losses
        is_greedy = correct_tokens == [request.scored for request in batch]
        return np.stack([log_probabilities, is_greedy], axis=1)

    def _padded_size(self, batch: Sequence[Request]) -> tuple[int, int]:
        if self.fixed_size:
            return self.fixed_size
        longest = max((request.input_length for request in batch), default=1)
        padding = -longest % self.length_multiple
        return max(len(batch), 1), longest + padding

    def _batches(self, requests: Sequence[Request], batch_tokens: int) -> list[list[int]]:
        """Group the requests' indices, the longest first: that needs little padding, and runs out of memory early."""
        lengths = [request.input_length for request in requests]
        batches: list[list[int]] = []
        width = 0
        for index in sorted(range(len(requests)), key=lambda index: -lengths[index]):
            if not batches or self._is_full(len(batches[-1]), width, lengths[index], batch_tokens):
                batches.append([])
                width = lengths[index]
            batches[-1].append(index)
        return batches

    def _is_full(self, sequences: int, width: int, next_length: int, batch_tokens: int) -> bool:
        if self.fixed_size:
            return sequences == self.fixed_size[0]
        if (sequences + 1) * width > batch_tokens:
            return True
        is_large_enough = sequences * width >= MIN_FILL * batch_tokens
        return is_large_enough and next_length < (1 - MAX_PADDING) * width
