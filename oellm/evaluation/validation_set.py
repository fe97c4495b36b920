"""The rows of a validation set. Row i is the same in every round, for any batch size and number of ranks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from oellm.data.loading.copies import group_numbers
from oellm.data.loading.dataset import Source
from oellm.data.loading.documents import Documents, Pieces
from oellm.data.loading.loader import IGNORED, Batch
from oellm.evaluation.validation_limits import Part, limit_documents, limit_rows, spread_order

MAX_MAPS = 64


@dataclass(frozen=True)
class ValidationSet:
    name: str
    sources: list[Source]
    is_held_out: bool
    by_document: bool
    max_documents: int | None
    max_sequences: int | None
    batch_size: int
    takes_first: bool  # A limit takes the first documents, in place of a share of every part.


def _parts(found: ValidationSet, documents: list[Documents]) -> list[Part]:
    """Each held-out source, or each folder of chunks and each other file. How the job lists them does not matter."""
    parts = [Part(number, np.arange(len(each.lengths)), each.lengths) for number, each in enumerate(documents)]
    if found.is_held_out:  # Their order is a random one.
        return sorted(parts, key=lambda part: found.sources[part.source].corpus.digest)
    corpus, whole = found.sources[0].corpus, parts[0].take(np.argsort(documents[0].starts))
    groups = group_numbers(corpus)
    group_of = groups[documents[0].places(whole.numbers)[0]]
    checksums = {group: file.bin_sha256 for group, file in zip(groups.tolist(), corpus.files)}
    parts = [whole.take(group_of == group) for group in sorted(checksums, key=checksums.__getitem__)]
    return [part.take(spread_order(len(part.numbers))) for part in parts]


def _chosen(found: ValidationSet, documents: list[Documents], seq_len: int) -> list[Part]:
    if found.takes_first:
        parts = [Part(number, np.arange(len(each.lengths)), each.lengths) for number, each in enumerate(documents)]
    else:
        parts = _parts(found, documents)
        if found.max_documents:
            parts = limit_documents(parts, found.max_documents)
        if found.max_sequences and found.by_document:
            parts = limit_documents([part.take(part.lengths > 1) for part in parts], found.max_sequences)
        elif found.max_sequences:
            parts = limit_rows(parts, found.max_sequences, seq_len)
    return [part.take(np.argsort(documents[part.source].starts[part.numbers])) for part in parts]


class ValidationSequences:
    """Documents keep the order of their files. Concatenated rows overlap by a token, so none goes unscored."""

    def __init__(self, found: ValidationSet, seq_len: int, mask_eot_loss: bool) -> None:
        self._seq_len, self._sources = seq_len, found.sources
        self._masks_eos, self._documents = mask_eot_loss, [source.documents(MAX_MAPS) for source in found.sources]
        parts, first = _chosen(found, self._documents, seq_len), slice(found.max_documents)
        self._source_of = np.repeat([part.source for part in parts], [len(part.numbers) for part in parts])[first]
        self._number_of = np.concatenate([part.numbers for part in parts])[first]
        lengths = np.concatenate([part.lengths for part in parts])[first]
        self._edges = edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        # Each row is the stretch [begin, end) of the documents laid end to end.
        begins = edges[:-1][lengths > 1] if found.by_document else np.arange(0, edges[-1] - 1, seq_len)
        self._begins = begins[: found.max_sequences]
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

    def read_before(self, first: int, rows: int, count: int) -> np.ndarray:
        """For each row, the `count` tokens of the same document before its first. -1 fills the left of fewer."""
        tokens = np.full((rows, count), -1, np.int32)
        for row, begin in enumerate(self._begins[first : first + rows]):
            slot = np.searchsorted(self._edges, begin, side="right") - 1
            offset = begin - self._edges[slot]
            if length := min(offset, count):
                piece = np.array([[count - length], [self._number_of[slot]], [offset - length], [length]])
                self._documents[self._source_of[slot]].copy(Pieces(*piece), tokens[row])
        return tokens
