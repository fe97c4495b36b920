"""Best-fit packing: no document is cut unless it is longer than a sequence.

Pieces of equal length are interchangeable, so the plan is made on the histogram of lengths: a few
thousand patterns, each repeated for many sequences. An epoch permutes the sequences, and assigns the
pieces of each length to their slots anew, which gives every document new neighbours.
"""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from pathlib import Path

import numpy as np

from oellm.data.loading.documents import Pieces, join_pieces, spread
from oellm.data.store.cache import Arrays, cached_arrays, open_array
from oellm.data.store.permutation import hashed, permute

MAX_STRIDE = 1 << 20  # Its product with the number of a piece fits in int64.


def cached_plan(cache: list[Path], index: Path, sequence_tokens: int) -> Path:
    """Return the folder of the plan for the documents of `index`."""
    key = [index.name, sequence_tokens]
    return cached_arrays(cache, "best-fit", key, lambda: plan(open_array(index, "length"), sequence_tokens))


def plan(lengths: np.ndarray, sequence_tokens: int) -> Arrays:
    """Cut documents into pieces, and find the patterns that pack them. The arrays' names are stored in the cache.

    A long document gives whole sequences and then a rest, which ends in its EOS and is packed with others.
    """
    whole_sequences, rests = np.divmod(lengths, sequence_tokens)
    key_type = np.uint16 if sequence_tokens < 1 << 16 else np.int32  # NumPy sorts 16-bit keys by radix.
    counts = np.bincount(rests, minlength=sequence_tokens + 1)  # Of the pieces of each length.
    # The documents that have a rest, sorted by its length.
    by_rest = np.argsort(rests.astype(key_type), kind="stable")[counts[0] :]
    long = np.flatnonzero(whole_sequences)
    # For each whole sequence: which of the long documents it is cut from, and its number in that document.
    owner, nth = spread(whole_sequences[long])
    counts[0] = 0
    counts[sequence_tokens] = len(owner)

    patterns = _patterns(counts, sequence_tokens)
    used = np.zeros_like(counts)
    slots = []  # length, place in the sequence, and the first of that length's pieces that the slot takes
    for pattern, repeats in patterns:
        place = 0
        for length in pattern:
            slots.append((length, place, used[length]))
            used[length] += repeats
            place += length
    assert np.array_equal(used, counts)
    document_type = np.uint32 if len(lengths) < 1 << 32 else np.int64
    return {
        # For each piece, sorted by length: its document, and how many whole sequences of that come before it.
        "document": np.concatenate([by_rest, long[owner]], dtype=document_type, casting="unsafe"),
        "rows_before": np.concatenate([whole_sequences[by_rest], nth], dtype=np.int32, casting="unsafe"),
        "count_of_length": counts,
        "slots": np.array(slots, np.int64),
        # For each pattern: its first slot, and its first sequence.
        "pattern_slots": np.cumsum([0] + [len(pattern) for pattern, _ in patterns]),
        "pattern_rows": np.cumsum([0] + [repeats for _, repeats in patterns]),
    }


def _patterns(counts: np.ndarray, sequence_tokens: int) -> list[tuple[list[int], int]]:
    """Start a sequence with the longest piece left, fill it, and repeat that sequence while its lengths last."""
    left = counts.copy()
    patterns = []
    for longest in np.flatnonzero(counts)[::-1].tolist():
        while left[longest]:
            pattern = []
            length = longest
            gap = sequence_tokens
            while length:
                pattern.append(length)
                left[length] -= 1
                gap -= length
                length = _next_length(left, gap, longest)
            uses = Counter(pattern)
            further = min(int(left[length]) // times for length, times in uses.items())
            for length, times in uses.items():
                left[length] -= further * times
            patterns.append((pattern, further + 1))
    return patterns


def _next_length(left: np.ndarray, gap: int, longest: int) -> int:
    """Choose a piece that closes the gap, else half of a pair that does, else the longest that leaves such a gap.

    Taking the longest that fits, as plain best fit does, uses the short pieces up too early.
    """
    if gap == 0 or left[gap]:
        return gap
    if gap <= 2 * longest:
        pairs = np.minimum(left[1:gap], left[gap - 1 : 0 : -1])  # pairs[i] joins i + 1 and gap - i - 1
        if gap % 2 == 0:
            pairs[gap // 2 - 1] //= 2
        if pairs.any():
            return gap - 1 - int(pairs.argmax())
    fitting = np.flatnonzero(left[: min(gap, longest) + 1])
    if not len(fitting):
        return 0
    shortest = fitting[0]
    leaving_room = fitting[fitting <= gap - 2 * shortest]  # These leave room for a pair.
    return int(leaving_room[-1] if len(leaving_room) else fitting[-1])


class BestFit:
    """Finds the pieces of any sequence in a plan."""

    def __init__(self, folder: Path, sequence_tokens: int, seed: int) -> None:
        self._sequence_tokens = sequence_tokens
        self._seed = seed
        self._document = open_array(folder, "document")
        self._sequences_before = open_array(folder, "rows_before")
        self._counts = open_array(folder, "count_of_length")
        self._slots = open_array(folder, "slots")
        self._first_slot = open_array(folder, "pattern_slots")
        self._first_sequence = open_array(folder, "pattern_rows")
        self._first_of_length = np.cumsum(self._counts) - self._counts
        self._assignment = lru_cache(2)(self._assign_pieces)
        self.sequences_per_epoch = int(self._first_sequence[-1])

    def epoch_of(self, sequence: int) -> int:
        return sequence // self.sequences_per_epoch

    def start_of_epoch(self, epoch: int) -> tuple[int, int]:
        """Return its first sequence, and how many tokens of that belong to the epoch before: none."""
        return epoch * self.sequences_per_epoch, 0

    def pieces(self, sequences: np.ndarray, places: np.ndarray) -> Pieces:
        """Return the pieces of the `sequences`, which ascend. Each begins at its entry of `places`."""
        epochs, in_epoch = np.divmod(sequences, self.sequences_per_epoch)
        found = [
            self._epoch_pieces(epoch, in_epoch[epochs == epoch], places[epochs == epoch])
            for epoch in np.unique(epochs).tolist()
        ]
        return join_pieces(found)

    def _assign_pieces(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each length's stride and shift. `stride * slot + shift` permutes its pieces.

        They are in random order already. A shift alone would keep two pieces of one length together in every epoch.
        """
        lengths = np.arange(len(self._counts))
        counts = np.maximum(self._counts, 1)
        strides = hashed(lengths, "stride", self._seed, epoch) % MAX_STRIDE
        while (shares_factor := np.gcd(strides, counts) != 1).any():
            strides += shares_factor
        return strides, hashed(lengths, "shift", self._seed, epoch) % counts

    def _epoch_pieces(self, epoch: int, sequences: np.ndarray, places: np.ndarray) -> Pieces:
        # For each sequence: its number in the plan, its pattern, and which repeat of that it is.
        planned = permute(sequences, self.sequences_per_epoch, "rows", self._seed, epoch)
        pattern = np.searchsorted(self._first_sequence, planned, side="right") - 1
        repeat = planned - self._first_sequence[pattern]
        # From here on, for each slot of those patterns.
        sequence, nth = spread(self._first_slot[pattern + 1] - self._first_slot[pattern])
        length, place, first = self._slots[self._first_slot[pattern][sequence] + nth].T
        strides, shifts = self._assignment(epoch)
        slot_among_equals = first + repeat[sequence]  # Among all slots of its length.
        piece_among_equals = (slot_among_equals * strides[length] + shifts[length]) % self._counts[length]
        piece = self._first_of_length[length] + piece_among_equals
        offset = self._sequences_before[piece].astype(np.int64) * self._sequence_tokens
        return Pieces(places[sequence] + place, self._document[piece].astype(np.int64), offset, length)
