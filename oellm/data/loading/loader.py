"""The loader. Global sequence i is a pure function of the seed and i; a rank takes its slice last."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oellm.data.ahead import ahead
from oellm.data.loading.dataset import Dataset
from oellm.data.loading.documents import Pieces
from oellm.data.loading.mixing import Draw, Timeline
from oellm.data.store.mapping import MAX_MAPS

IGNORED = -100
READ_AHEAD_TOKENS = 1 << 19  # Planning has a fixed cost, so small batches are read several steps at a time.
QUICK_READ_SECONDS = 0.005  # A slower read, as of a tiny source with thousands of epochs, gains nothing by growing.


class Batch(NamedTuple):
    """Each is int32 of shape (sequences, seq_len)."""

    inputs: np.ndarray
    labels: np.ndarray  # IGNORED where the loss leaves a position out.
    positions: np.ndarray  # 0 wherever a document, a sequence or the padding begins: these are the boundaries.

    def sequences(self, first: int, count: int) -> Batch:
        return Batch(*(array[first : first + count] for array in self))


class Loader:
    def __init__(self, dataset: Dataset, timeline: Timeline, rank: int = 0, ranks: int = 1) -> None:
        assert timeline.global_batch_size % ranks == 0
        self._dataset, self._timeline = dataset, timeline
        self._share = timeline.global_batch_size // ranks
        self._own_sequences = rank * self._share + np.arange(self._share)
        self._sequence_tokens = dataset.seq_len + 1
        files = sum(len(source.corpus.files) for source in dataset.sources.values())
        self.sources = {
            name: (source.documents(MAX_MAPS * len(source.corpus.files) // files), source.packing())
            for name, source in dataset.sources.items()
        }
        self._names = {dataset.key_of(name): name for name in dataset.sources}

    def __iter__(self) -> Iterator[Batch]:
        """This rank's sequences of each step after the timeline's start, without end."""
        with contextlib.closing(ahead(self._growing_reads())) as batches:
            for batch in batches:
                for first in range(0, len(batch.inputs), self._share):
                    yield batch.sequences(first, self._share)

    def _growing_reads(self) -> Iterator[Batch]:
        step, steps = self._timeline.start.step + 1, 1  # The first batch waits for no other.
        most_steps = max(1, READ_AHEAD_TOKENS // (self._share * self._sequence_tokens))
        while True:
            began = time.thread_time()
            batch, step = self.read(step, steps), step + steps
            if time.thread_time() - began < QUICK_READ_SECONDS:
                steps = min(4 * steps, most_steps)
            yield batch

    def pieces(self, step: int, steps: int = 1) -> Iterator[tuple[Draw, Pieces]]:
        first_sequences = self._timeline.sequences_after(step - 1) + np.arange(steps) * self._timeline.global_batch_size
        for draw in self._timeline.draws((first_sequences[:, None] + self._own_sequences).ravel()):
            name = self._names[draw.source]
            _, packing = self.sources[name]
            yield (
                Draw(name, draw.which, draw.sequences),
                packing.pieces(draw.sequences, draw.which * self._sequence_tokens),
            )

    def read(self, step: int, steps: int = 1) -> Batch:
        """This rank's sequences of `steps` steps from `step` on, counting from 1."""
        sequences, width = steps * self._share, self._sequence_tokens
        tokens, positions = np.zeros((2, sequences * width), np.int32)
        filled, masked_id = np.zeros(sequences, np.int64), np.full(sequences, IGNORED, np.int32)
        ramp = np.arange(width, dtype=np.int32)
        for draw, pieces in self.pieces(step, steps):
            documents, _ = self.sources[draw.source]
            documents.copy(pieces, tokens)
            for place, length in zip(pieces.place.tolist(), pieces.length.tolist()):
                positions[place : place + length] = ramp[:length]
            filled += np.bincount(pieces.place // width, pieces.length, sequences).astype(np.int64)
            if (eos_id := self._dataset.sources[draw.source].eos_id) is not None:
                masked_id[draw.which] = eos_id

        tokens, positions = tokens.reshape(sequences, width), positions.reshape(sequences, width)
        labels = tokens[:, 1:].copy()
        for sequence in np.flatnonzero(filled < width).tolist():
            labels[sequence, filled[sequence] - 1 :] = IGNORED
            positions[sequence, filled[sequence] :] = ramp[: width - filled[sequence]]
        if self._dataset.mask_eot_loss:
            labels[labels == masked_id[:, None]] = IGNORED
        return Batch(tokens[:, :-1], labels, positions[:, :-1])
