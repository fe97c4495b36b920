"""The rows of a validation set. Row i is the same in every round, for any batch size and number of ranks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from oellm.data.cache import open_array
from oellm.data.dataset import Source
from oellm.data.documents import Pieces
from oellm.data.loader import IGNORED, Batch

MAX_MAPS = 64


@dataclass(frozen=True)
class ValidationSet:
    name: str
    sources: list[Source]
    by_document: bool
    most_documents: int | None
    most_rows: int | None
    batch_rows: int


class Rows:
    """Documents keep the order of their files. Concatenated rows overlap by a token, so none goes unscored."""

    def __init__(self, found: ValidationSet, seq_len: int, mask_eot_loss: bool) -> None:
        self._seq_len, self._sources = seq_len, found.sources
        self._masks_eos, self._documents = mask_eot_loss, [source.open(MAX_MAPS)[0] for source in found.sources]
        orders = [np.argsort(open_array(source.index, "start")) for source in found.sources]
        chosen = slice(found.most_documents)
        self._source_of = np.repeat(np.arange(len(orders)), [len(order) for order in orders])[chosen]
        self._number_of = np.concatenate(orders)[chosen]
        lengths = np.concatenate([each.lengths[order] for each, order in zip(self._documents, orders)])[chosen]
        self._edges = edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        # Each row is the stretch [begin, end) of the documents laid end to end.
        begins = edges[:-1][lengths > 1] if found.by_document else np.arange(0, edges[-1] - 1, seq_len)
        self._begins = begins[: found.most_rows]
        limits = edges[np.searchsorted(edges, self._begins, side="right")] if found.by_document else edges[-1]
        self._ends = np.minimum(self._begins + seq_len + 1, limits)
        self.count = len(self._begins)

    def read(self, first: int, rows: int) -> Batch:
        """Rows beyond the last are padding."""
        tokens, positions = np.zeros((2, rows, self._seq_len + 1), np.int32)
        is_scored = np.zeros(tokens.shape, bool)
        for row, (begin, end) in enumerate(zip(self._begins[first : first + rows], self._ends[first : first + rows])):
            slots = np.arange(np.searchsorted(self._edges, begin, side="right") - 1, np.searchsorted(self._edges, end))
            starts = np.maximum(self._edges[slots], begin)
            lengths = np.minimum(self._edges[slots + 1], end) - starts
            pieces = Pieces(starts - begin, self._number_of[slots], starts - self._edges[slots], lengths)
            positions[row, : end - begin] = np.arange(end - begin) - np.repeat(pieces.place, lengths)
            for number in np.unique(self._source_of[slots]):
                is_own, eos_id = self._source_of[slots] == number, self._sources[number].eos_id
                self._documents[number].copy(Pieces(*(column[is_own] for column in pieces)), tokens[row])
                is_kept = tokens[row, : end - begin] != eos_id if self._masks_eos else True
                is_scored[row, : end - begin] |= np.repeat(is_own, lengths) & is_kept
        return Batch(tokens[:, :-1], np.where(is_scored, tokens, IGNORED)[:, 1:], positions[:, :-1])
