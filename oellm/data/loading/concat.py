"""Packing by concatenation: the epochs form one endless stream, which is cut into sequences.

An epoch permutes blocks of documents and then shuffles the documents within each window of blocks.
The sequences of a window are shuffled too, or one long document would fill whole batches by itself.
Finding a sequence takes one search over the windows and one over that window's documents.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from oellm.data.loading.documents import BLOCK_DOCUMENTS, Lengths, Pieces, spread
from oellm.data.store.permutation import permute, shuffled

WINDOW_BLOCKS = 64


class Concatenation:
    def __init__(self, documents: Lengths, sequence_tokens: int, seed: int) -> None:
        self._documents, self._sequence_tokens, self._seed = documents, sequence_tokens, seed
        self.sequences_per_epoch = documents.tokens / sequence_tokens
        self._epoch = lru_cache(2)(self._shuffle_epoch)
        self._window = lru_cache(3)(self._shuffle_window)

    def epoch_of(self, sequence: int) -> int:
        """That of the sequence's first token, from 0."""
        return sequence * self._sequence_tokens // self._documents.tokens

    def start_of_epoch(self, epoch: int) -> tuple[int, int]:
        """Its first sequence, and how many tokens of that sequence belong to the epoch before."""
        return divmod(epoch * self._documents.tokens, self._sequence_tokens)

    def pieces(self, sequences: np.ndarray, places: np.ndarray) -> Pieces:
        """`sequences` ascend. Each begins at its entry of `places`."""
        found, sequences = [], self._scatter(sequences)
        order = np.argsort(sequences)
        sequences, places = sequences[order], places[order]
        # What is left of each sequence, as the stretch [begin, end) of the stream.
        begin, end = sequences * self._sequence_tokens, (sequences + 1) * self._sequence_tokens
        shift = places - begin
        while len(begin):
            documents, edges = self._window_at(int(begin[0]))
            count = np.searchsorted(begin, edges[-1])
            low, high = begin[:count], np.minimum(end[:count], edges[-1])
            first = np.searchsorted(edges, low, side="right") - 1
            sequence, nth = spread(np.searchsorted(edges, high) - first)
            slot = first[sequence] + nth
            start, stop = np.maximum(edges[slot], low[sequence]), np.minimum(edges[slot + 1], high[sequence])
            found.append((start + shift[sequence], documents[slot], start - edges[slot], stop - start))
            begin[:count] = high
            unfinished = begin < end
            begin, end, shift = begin[unfinished], end[unfinished], shift[unfinished]
        return Pieces(*map(np.concatenate, zip(*found)))

    def _scatter(self, sequences: np.ndarray) -> np.ndarray:
        """The sequences' places in the stream. One that spans two windows keeps its place, so epochs stay in order."""
        width, scattered, done = self._sequence_tokens, sequences.copy(), 0
        while done < len(sequences) and self._documents.tokens >= 2 * width:
            _, edges = self._window_at(int(sequences[done]) * width)
            first, end = -(-int(edges[0]) // width), int(edges[-1]) // width
            inside = slice(done, int(np.searchsorted(sequences, end)))
            scattered[inside] = first + permute(sequences[inside] - first, end - first, "rows", self._seed, first)
            done = max(inside.stop, done + 1)
        return scattered

    def _window_at(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, within = divmod(position, self._documents.tokens)
        return self._window(epoch, int(np.searchsorted(self._epoch(epoch)[1], within, side="right")) - 1)

    def _shuffle_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the blocks, and where in the epoch each window begins."""
        block_tokens = self._documents.block_tokens
        blocks = shuffled(len(block_tokens), "blocks", self._seed, epoch)
        in_order = block_tokens[blocks]
        return blocks, (np.cumsum(in_order) - in_order)[::WINDOW_BLOCKS]

    def _shuffle_window(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray]:
        """The window's documents in order, and the edges between them in the stream."""
        blocks, window_starts = self._epoch(epoch)
        blocks = blocks[window * WINDOW_BLOCKS : (window + 1) * WINDOW_BLOCKS]
        documents = (blocks[:, None] * BLOCK_DOCUMENTS + np.arange(BLOCK_DOCUMENTS)).ravel()
        documents = documents[documents < len(self._documents.lengths)]
        documents = documents[shuffled(len(documents), "window", self._seed, epoch, window)]
        edges = np.zeros(len(documents) + 1, np.int64)
        np.cumsum(self._documents.lengths[documents], dtype=np.int64, out=edges[1:])
        return documents, edges + (epoch * self._documents.tokens + int(window_starts[window]))
