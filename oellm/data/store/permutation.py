"""Shuffles that are pure functions of their keys. Checkpoints rely on them: they must never change."""

from __future__ import annotations

import hashlib

import numpy as np

_ROUNDS = 6


def _key_bytes(*keys: int | str) -> bytes:
    return hashlib.sha512(repr(keys).encode()).digest()


def shuffled(count: int, *keys: int | str) -> np.ndarray:
    """Return a whole permutation. NumPy promises a fixed stream for `RandomState` only, not for `Generator`."""
    return np.random.RandomState(np.frombuffer(_key_bytes(*keys), "<u4")).permutation(count)


def _mix(values: np.ndarray) -> np.ndarray:
    """Scramble the bits of each value with the finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hashed(values: np.ndarray, *keys: int | str) -> np.ndarray:
    """Return a non-negative pseudo-random number for each value."""
    key = np.frombuffer(_key_bytes(*keys), "<u8")[0]
    return (_mix(values.astype(np.uint64) + key) >> np.uint64(1)).astype(np.int64)


def permute(indices: np.ndarray, count: int, *keys: int | str) -> np.ndarray:
    """Return where a permutation of `range(count)` sends `indices`, without building it.

    A Feistel network permutes the next power of two; a result past `count` goes through it again.
    """
    bits = max(int(count - 1).bit_length(), 2)
    round_keys = np.frombuffer(_key_bytes(*keys), "<u8")[:_ROUNDS]
    result = indices.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        values = result[pending]
        low_bits = bits // 2
        for key in round_keys:
            high_bits = bits - low_bits
            low = values & np.uint64((1 << low_bits) - 1)
            high = ((values >> np.uint64(low_bits)) ^ _mix(low + key)) & np.uint64((1 << high_bits) - 1)
            values = (low << np.uint64(high_bits)) | high  # The halves change places.
            low_bits = high_bits
        result[pending] = values
        pending = pending[values >= np.uint64(count)]
    return result.astype(np.int64)
