"""Memory maps that hold no file handle.

Python's `mmap` keeps a duplicate of the descriptor before 3.13, so a shuffled read over thousands of
chunks would either run out of handles or reopen a file for every document.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
import weakref
from pathlib import Path

import numpy as np

MAX_MAPS = 40_000  # Linux allows a process 65,530 by default.
_COLD_SECONDS = 10e-6  # For each piece. One that is in memory takes about a tenth of this.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_file(path: Path, dtype: str) -> np.ndarray:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return np.empty(0, dtype)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    memory = (ctypes.c_char * size).from_address(address)
    # Every slice of the array keeps `memory` alive. At exit a read-ahead thread may still be reading.
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    tokens = np.frombuffer(memoryview(memory), dtype)
    tokens.flags.writeable = False
    return tokens


class Maps:
    """Token files by number, each mapped when it is first read, and at most `limit` at once."""

    def __init__(self, files: list[tuple[Path, str]], limit: int) -> None:
        self._files = files
        self._limit = max(limit, 1)
        self._maps: dict[int, tuple[np.ndarray, int]] = {}  # The tokens and their address.
        self._is_cold = True  # Whether the last copy was slow enough to have come from the disk.

    def copy(self, files: np.ndarray, starts: np.ndarray, counts: np.ndarray, out: np.ndarray, at: np.ndarray) -> None:
        """Copy `counts` tokens from `starts` in `files`, to `at` in `out`. Each array has one entry for each piece."""
        pieces = list(zip(*(column.tolist() for column in (files, starts, starts + counts, at, at + counts))))
        maps = self._maps
        began = time.perf_counter()
        if self._is_cold:
            # Left to page faults, the pieces would wait for the disk one by one, and each would bring
            # hundreds of kilobytes of its neighbours along. For data in memory, asking only costs time.
            for file, start, stop, _, _ in pieces:
                tokens, address = maps.get(file) or self._map(file)
                first = address + start * tokens.itemsize
                end = address + stop * tokens.itemsize
                first -= first % mmap.PAGESIZE
                _libc.madvise(first, end - first, mmap.MADV_WILLNEED)
        for file, start, stop, first, end in pieces:
            tokens, _ = maps.get(file) or self._map(file)
            out[first:end] = tokens[start:stop]
        self._is_cold = time.perf_counter() - began > _COLD_SECONDS * len(pieces)

    def _map(self, number: int) -> tuple[np.ndarray, int]:
        if len(self._maps) >= self._limit:
            self._maps.popitem()
        tokens = map_file(*self._files[number])
        self._maps[number] = tokens, tokens.ctypes.data
        return self._maps[number]
