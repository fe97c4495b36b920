"""Packing for a source that earlier runs have read in part: first what they left, then whole epochs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oellm.data.loading.best_fit import BestFit
from oellm.data.loading.concat import Concatenation
from oellm.data.loading.documents import Lengths, Pieces
from oellm.data.store.cache import open_array


@dataclass(frozen=True)
class Unread:
    """An index whose entries are stretches of documents: `document`, `offset` and `length`."""

    index: Path
    plan: Path | None  # For best fit.


def packing_of(index: Path, plan: Path | None, row_tokens: int, seed: int) -> Concatenation | BestFit:
    if plan:
        return BestFit(plan, row_tokens, seed)
    return Concatenation(Lengths(index), row_tokens, seed)


class UnreadFirst:
    def __init__(self, unread: Unread, epochs: Concatenation | BestFit, row_tokens: int, seed: int) -> None:
        self.epochs, self.rows_per_epoch = epochs, epochs.rows_per_epoch
        # Where all is unread, the same seed would give the next epoch the same order.
        self._stretches = packing_of(unread.index, unread.plan, row_tokens, seed + 1)
        self._document, self._offset = open_array(unread.index, "document"), open_array(unread.index, "offset")
        self.unread_rows = math.ceil(self._stretches.rows_per_epoch)
        self.earlier_epochs = int(open_array(unread.index, "earlier_epochs")[0])

    def epoch_of(self, row: int) -> int:
        if row < self.unread_rows:
            return self.earlier_epochs
        return self.earlier_epochs + 1 + self.epochs.epoch_of(row - self.unread_rows)

    def pieces(self, rows: np.ndarray, places: np.ndarray) -> Pieces:
        """`rows` ascend. Each begins at its entry of `places`."""
        found, count = [], int(np.searchsorted(rows, self.unread_rows))
        if count:
            place, stretch, offset, length = self._stretches.pieces(rows[:count], places[:count])
            found.append(Pieces(place, self._document[stretch], self._offset[stretch] + offset, length))
        if count < len(rows):
            found.append(self.epochs.pieces(rows[count:] - self.unread_rows, places[count:]))
        return Pieces(*map(np.concatenate, zip(*found)))
