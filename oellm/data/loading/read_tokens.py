"""Which tokens a count of sequences has read, and which of a source's tokens have been read least."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oellm.data.loading.copies import same_documents
from oellm.data.loading.dataset import Packing, Source
from oellm.data.loading.documents import Pieces, with_block_tokens
from oellm.data.loading.unread import UnreadFirst
from oellm.data.store.cache import Arrays

TOKENS_AT_ONCE = 1 << 30
SEQUENCES_AT_ONCE = 1 << 20


class Read(NamedTuple):
    whole: np.ndarray  # For each document, how often all of it was read.
    parts: Pieces  # What was read besides. Their places mean nothing.

    def documents(self) -> np.ndarray:
        """For each document, whether any of it was read."""
        is_read = self.whole > 0
        is_read[self.parts.document] = True
        return is_read


def read_by(source: Source, sequences: int) -> Read:
    """What the first `sequences` sequences hold. It needs the indexes alone."""
    documents = source.documents()
    packing = source.packing()
    stretches = []
    if isinstance(packing, UnreadFirst):
        stretches.append(_pieces(packing, range(min(sequences, packing.unread_sequences)), source.sequence_tokens))
        sequences = max(sequences - packing.unread_sequences, 0)
        packing = packing.epochs
    epochs = packing.epoch_of(sequences)
    first_sequence, earlier_tokens = packing.start_of_epoch(epochs)
    stretches.append(_pieces(packing, range(first_sequence, sequences), source.sequence_tokens, earlier_tokens))

    whole = np.full(len(documents.lengths), epochs, np.int64)
    parts = [Pieces(*np.empty((4, 0), np.int64))]
    for pieces in (pieces for stretch in stretches for pieces in stretch):
        numbers, which = np.unique(pieces.document, return_inverse=True)
        is_whole = np.bincount(which, pieces.length) == documents.lengths[numbers]
        whole[numbers[is_whole]] += 1
        parts.append(Pieces(*(column[~is_whole[which]] for column in pieces)))
    return Read(whole, Pieces(*map(np.concatenate, zip(*parts))))


def _pieces(packing: Packing, sequences: range, sequence_tokens: int, earlier_tokens: int = 0) -> Iterator[Pieces]:
    """The first sequence may begin with `earlier_tokens` of the epoch before, which are left out."""
    at_once = max(1, min(SEQUENCES_AT_ONCE, TOKENS_AT_ONCE // sequence_tokens))
    for first in range(sequences.start, sequences.stop, at_once):
        numbers = np.arange(first, min(first + at_once, sequences.stop))
        pieces = packing.pieces(numbers, (numbers - sequences.start) * sequence_tokens)
        yield Pieces(*(column[pieces.place >= earlier_tokens] for column in pieces))


def least_read(source: Source, earlier: Sequence[tuple[Source, int]]) -> Arrays:
    """The index of an `Unread`: the stretches of `source` that the `earlier` sources have read least often."""
    lengths = source.documents().lengths
    edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])  # With the documents laid end to end.
    whole, begins, ends = np.zeros(len(lengths), np.int64), [], []
    for other, sequences in earlier:
        read, number_here = read_by(other, sequences), same_documents(other, source)
        np.add.at(whole, number_here[number_here >= 0], read.whole[number_here >= 0])
        parts = Pieces(*(column[number_here[read.parts.document] >= 0] for column in read.parts))
        numbers = number_here[parts.document]
        # Under another data.eos_id, a document may be a token shorter.
        begins.append(edges[numbers] + np.minimum(parts.offset, lengths[numbers]))
        ends.append(edges[numbers] + np.minimum(parts.offset + parts.length, lengths[numbers]))

    # Between two neighbouring cuts, every token was read equally often.
    cuts = np.unique(np.concatenate([edges, *begins, *ends]))
    firsts = cuts[:-1]
    document = np.searchsorted(edges, firsts, side="right") - 1
    times = whole[document] + _count_up_to(begins, firsts) - _count_up_to(ends, firsts)
    is_least, offset = times == times.min(), firsts - edges[document]

    starts_anew = is_least & ((offset == 0) | ~np.roll(is_least, 1))
    length = np.add.reduceat(np.diff(cuts) * is_least, np.flatnonzero(starts_anew))
    document, offset = document[starts_anew], offset[starts_anew]
    # Best fit spreads a long document over the whole epoch. Its scraps would give longer sequences no long context.
    if (
        any(other.plan and other.sequence_tokens < source.sequence_tokens for other, _ in earlier)
        and (offset == 0).any()
    ):
        document = document[offset == 0]
        offset, length = np.zeros_like(document), lengths[document]
    columns = {"document": document, "offset": offset, "length": length.astype(np.int32)}
    return {**with_block_tokens(columns), "earlier_epochs": times.min(keepdims=True)}


def _count_up_to(places: list[np.ndarray], limits: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(np.concatenate(places)), limits, side="right")
