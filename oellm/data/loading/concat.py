"""Packing by concatenation: the epochs form one endless stream, which is cut into sequences.

An epoch permutes blocks of documents and then shuffles the documents within each window of blocks.
The sequences of a window are shuffled too, or one long document would fill whole batches by itself.
Finding a sequence takes one search over the windows and one over that window's documents.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from oellm.data.loading.documents import BLOCK_DOCUMENTS, Lengths, Pieces, join_pieces, spread
from oellm.data.store.permutation import permute, shuffled

WINDOW_BLOCKS = 64


class Concatenation:
    """Finds the pieces of any sequence in the stream."""

    def __init__(self, documents: Lengths, sequence_tokens: int, seed: int) -> None:
        self._documents = documents
        self._sequence_tokens = sequence_tokens
        self._seed = seed
        self.sequences_per_epoch = documents.tokens / sequence_tokens
        self._epoch = lru_cache(2)(self._shuffle_epoch)
        self._window = lru_cache(3)(self._shuffle_window)

    def epoch_of(self, sequence: int) -> int:
        """Return the epoch of the sequence's first token, counting from 0."""
        return sequence * self._sequence_tokens // self._documents.tokens

    def start_of_epoch(self, epoch: int) -> tuple[int, int]:
        """Return its first sequence, and how many tokens of that belong to the epoch before."""
        return divmod(epoch * self._documents.tokens, self._sequence_tokens)

    def pieces(self, sequences: np.ndarray, places: np.ndarray) -> Pieces:
        """Return the pieces of the `sequences`, which ascend. Each begins at its entry of `places`."""
        in_stream = self._scatter(sequences)
        order = np.argsort(in_stream)
        # What is left of each sequence, as the stretch [begin, end) of the stream.
        begin = in_stream[order] * self._sequence_tokens
        end = begin + self._sequence_tokens
        shift = places[order] - begin  # From the stream to the batch.
        found = []
        while len(begin):  # One window at a time.
            documents, edges = self._window_at(int(begin[0]))
            # The first `count` sequences have the stretches [low, high) in this window.
            count = np.searchsorted(begin, edges[-1])
            low = begin[:count]
            high = np.minimum(end[:count], edges[-1])
            # Each gets one piece of every document that it overlaps.
            first = np.searchsorted(edges, low, side="right") - 1
            sequence, nth = spread(np.searchsorted(edges, high) - first)
            slot = first[sequence] + nth
            start = np.maximum(edges[slot], low[sequence])
            stop = np.minimum(edges[slot + 1], high[sequence])
            found.append(Pieces(start + shift[sequence], documents[slot], start - edges[slot], stop - start))

            begin[:count] = high
            unfinished = begin < end
            begin = begin[unfinished]
            end = end[unfinished]
            shift = shift[unfinished]
        return join_pieces(found)

    def _scatter(self, sequences: np.ndarray) -> np.ndarray:
        """Shuffle the sequences within their windows. One that spans two keeps its place, so epochs stay in order."""
        width = self._sequence_tokens
        if self._documents.tokens < 2 * width:  # No window holds two.
            return sequences
        scattered = sequences.copy()
        done = 0
        while done < len(sequences):
            _, edges = self._window_at(int(sequences[done]) * width)
            # The sequences [first, end) lie wholly inside this window.
            first = (int(edges[0]) + width - 1) // width
            end = int(edges[-1]) // width
            inside = slice(done, int(np.searchsorted(sequences, end)))
            scattered[inside] = first + permute(sequences[inside] - first, end - first, "rows", self._seed, first)
            done = max(inside.stop, done + 1)
        return scattered

    def _window_at(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, within = divmod(position, self._documents.tokens)
        _, window_starts = self._epoch(epoch)
        return self._window(epoch, int(np.searchsorted(window_starts, within, side="right")) - 1)

    def _shuffle_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the order of the blocks, and where in the epoch each window begins."""
        block_tokens = self._documents.block_tokens
        blocks = shuffled(len(block_tokens), "blocks", self._seed, epoch)
        in_order = block_tokens[blocks]
        return blocks, (np.cumsum(in_order) - in_order)[::WINDOW_BLOCKS]

    def _shuffle_window(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the window's documents in order, and the edges between them in the stream."""
        blocks, window_starts = self._epoch(epoch)
        blocks = blocks[window * WINDOW_BLOCKS : (window + 1) * WINDOW_BLOCKS]
        documents = (blocks[:, None] * BLOCK_DOCUMENTS + np.arange(BLOCK_DOCUMENTS)).ravel()
        documents = documents[documents < len(self._documents.lengths)]
        documents = documents[shuffled(len(documents), "window", self._seed, epoch, window)]
        edges = np.zeros(len(documents) + 1, np.int64)
        np.cumsum(self._documents.lengths[documents], dtype=np.int64, out=edges[1:])
        return documents, edges + (epoch * self._documents.tokens + int(window_starts[window]))
