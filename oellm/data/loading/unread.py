"""Packing for a source that earlier runs have read in part: first what they left, then whole epochs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oellm.data.loading.best_fit import BestFit
from oellm.data.loading.concat import Concatenation
from oellm.data.loading.documents import Lengths, Pieces, join_pieces
from oellm.data.store.cache import open_array


@dataclass(frozen=True)
class Unread:
    """An index whose entries are stretches of documents: `document`, `offset` and `length`."""

    index: Path
    plan: Path | None  # For best fit.


def packing_of(index: Path, plan: Path | None, sequence_tokens: int, seed: int) -> Concatenation | BestFit:
    if plan:
        return BestFit(plan, sequence_tokens, seed)
    return Concatenation(Lengths(index), sequence_tokens, seed)


class UnreadFirst:
    """A packing whose first `unread_sequences` hold the unread stretches. The others are those of `epochs`."""

    def __init__(self, unread: Unread, epochs: Concatenation | BestFit, sequence_tokens: int, seed: int) -> None:
        self.epochs = epochs
        self.sequences_per_epoch = epochs.sequences_per_epoch
        # The seed differs from the epochs'. Otherwise a wholly unread source would come twice in the same order.
        self._stretches = packing_of(unread.index, unread.plan, sequence_tokens, seed + 1)
        self._document = open_array(unread.index, "document")
        self._offset = open_array(unread.index, "offset")
        self.unread_sequences = math.ceil(self._stretches.sequences_per_epoch)
        self.earlier_epochs = int(open_array(unread.index, "earlier_epochs")[0])

    def epoch_of(self, sequence: int) -> int:
        if sequence < self.unread_sequences:
            return self.earlier_epochs
        return self.earlier_epochs + 1 + self.epochs.epoch_of(sequence - self.unread_sequences)

    def pieces(self, sequences: np.ndarray, places: np.ndarray) -> Pieces:
        """Return the pieces of the `sequences`, which ascend. Each begins at its entry of `places`."""
        count = int(np.searchsorted(sequences, self.unread_sequences))
        found = []
        if count:
            place, stretch, offset, length = self._stretches.pieces(sequences[:count], places[:count])
            found.append(Pieces(place, self._document[stretch], self._offset[stretch] + offset, length))
        if count < len(sequences):
            found.append(self.epochs.pieces(sequences[count:] - self.unread_sequences, places[count:]))
        return join_pieces(found)
