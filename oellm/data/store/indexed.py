"""Megatron's indexed dataset: `<prefix>.bin` holds tokens back to back, `<prefix>.idx` says where.

After its header, the `.idx` has each sequence's length (int32), each sequence's offset in bytes (int64), and the
number of each document's first sequence (int64). A "sequence" is Megatron's word here, for a document or a sentence.
"""

from __future__ import annotations

import hashlib
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oellm.errors import UserError
from oellm.files import sha256_file, sync

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, document boundaries
TOKEN_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_TYPE_CODES = {name: code for code, name in TOKEN_TYPES.items()}
MAX_DOCUMENT_TOKENS = 2**31 - 2  # Lengths are int32, and the loader may add an EOS.
_BLOCK = 1 << 20


def bin_path(prefix: Path) -> Path:
    return Path(f"{prefix}.bin")


def idx_path(prefix: Path) -> Path:
    return Path(f"{prefix}.idx")


def stat_pair(prefix: Path) -> tuple[os.stat_result, os.stat_result]:
    try:
        return bin_path(prefix).stat(), idx_path(prefix).stat()
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Copy or tokenize it again.") from None


def token_type(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "int32"


@dataclass(frozen=True)
class Index:
    """Where each document lies in the `.bin`, in tokens."""

    dtype: str
    starts: np.ndarray
    lengths: np.ndarray


def read_index(prefix: Path) -> Index:
    """Read the `.idx`, and check it against itself and against the size of the `.bin`."""
    path = idx_path(prefix)
    bin_status, idx_status = stat_pair(prefix)
    with path.open("rb") as file:
        header = file.read(HEADER.size)
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise UserError(f"{path} is not a Megatron index, or is truncated. Copy or tokenize it again.")
        _, version, type_code, sequences, boundary_count = HEADER.unpack(header)
        if version != 1 or type_code not in TOKEN_TYPES:
            raise UserError(
                f"{path} has version {version} and token type {type_code}. oellm reads version 1 with integers."
            )
        needed = HEADER.size + (4 + 8) * sequences + 8 * boundary_count  # Lengths, offsets and boundaries.
        size = idx_status.st_size
        if size < needed:
            raise UserError(f"{path} is truncated: it has {size:,} bytes of {needed:,}. Copy it again.")
        lengths = np.fromfile(file, "<i4", sequences)
        offsets = np.fromfile(file, "<i8", sequences)
        boundaries = np.fromfile(file, "<i8", boundary_count)

    dtype = TOKEN_TYPES[type_code]
    width = np.dtype(dtype).itemsize
    edges = np.zeros(sequences + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=edges[1:])
    if (lengths < 0).any() or not np.array_equal(offsets, edges[:-1] * width):
        raise UserError(f"{path} is damaged: its offsets do not follow from its lengths. Copy it again.")
    needed = int(edges[-1]) * width
    size = bin_status.st_size
    if size != needed:
        problem = "is truncated" if size < needed else "does not belong to its index"
        raise UserError(
            f"{bin_path(prefix)} {problem}: it has {size:,} bytes, and {path.name} describes {needed:,}. "
            "Copy both files again."
        )
    # Megatron may split a document into several sequences, and ends its boundaries with their count.
    # Titan-OELLM leaves that last entry out, and has one sequence per document.
    if boundary_count and boundaries[-1] == sequences:
        if boundaries[0] != 0 or (boundaries[1:] < boundaries[:-1]).any():
            raise UserError(f"{path} is damaged: its document boundaries are out of order. Copy it again.")
        edges = edges[boundaries]
    document_lengths = np.diff(edges)
    if document_lengths.max(initial=0) > MAX_DOCUMENT_TOKENS:
        raise UserError(f"{path} has a document of more than {MAX_DOCUMENT_TOKENS:,} tokens. Split it.")
    return Index(dtype, edges[:-1], document_lengths.astype(np.int32))


class IndexedWriter:
    """Writes one document per sequence, in constant memory. The caller renames the files into place."""

    def __init__(self, prefix: Path, dtype: str) -> None:
        self.documents = self.tokens = 0
        self._prefix = prefix
        self._dtype = dtype
        self._bin = bin_path(prefix).open("wb")
        self._idx = idx_path(prefix).open("w+b")
        self._idx.seek(HEADER.size)
        self._bin_digest = hashlib.sha256()

    def add(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        assert tokens.dtype == self._dtype and len(tokens) == lengths.sum()
        self._bin.write(tokens.data)
        self._bin_digest.update(tokens.data)
        self._idx.write(lengths.astype("<i4").data)
        self.documents += len(lengths)
        self.tokens += len(tokens)

    def finish(self) -> dict[str, Any]:
        """Complete the index, and return the pair's entry for a manifest."""
        count = self.documents
        width = np.dtype(self._dtype).itemsize
        offset = 0
        # The offsets follow from the lengths, which are read back a block at a time.
        for first in range(0, count, _BLOCK):
            self._idx.seek(HEADER.size + 4 * first)
            sizes = np.frombuffer(self._idx.read(4 * min(_BLOCK, count - first)), "<i4").astype("<i8") * width
            self._idx.seek(HEADER.size + 4 * count + 8 * first)
            self._idx.write((offset + np.cumsum(sizes) - sizes).data)
            offset += int(sizes.sum())
        for first in range(0, count + 1, _BLOCK):
            self._idx.write(np.arange(first, min(first + _BLOCK, count + 1), dtype="<i8").data)
        self._idx.seek(0)
        self._idx.write(HEADER.pack(MAGIC, 1, _TYPE_CODES[self._dtype], count, count + 1))
        self.close()
        sync(bin_path(self._prefix))
        sync(idx_path(self._prefix))
        return {
            "documents": count,
            "tokens": self.tokens,
            "bin_sha256": self._bin_digest.hexdigest(),
            "idx_sha256": sha256_file(idx_path(self._prefix)),
        }

    def close(self) -> None:
        try:
            self._bin.close()
        finally:
            self._idx.close()
