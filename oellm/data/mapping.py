"""Memory maps that hold no file handle.

Python's `mmap` keeps a duplicate of the descriptor before 3.13, so a shuffled read over thousands of
chunks would either run out of handles or reopen a file for every document.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_tokens(path: Path, dtype: str) -> np.ndarray:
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
