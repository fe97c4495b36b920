"""Megatron's format, written and read from its description alone, with none of oellm's code."""

import itertools
import struct

import numpy as np

TYPE_CODES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def write_index(prefix, lengths, dtype, boundaries):
    offsets = [0, *itertools.accumulate(length * np.dtype(dtype).itemsize for length in lengths)][:-1]
    count, boundaries = len(lengths), list(boundaries)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, TYPE_CODES[dtype], count, len(boundaries))
    arrays = struct.pack(f"<{count}i{count}q{len(boundaries)}q", *lengths, *offsets, *boundaries)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_name(f"{prefix.name}.idx").write_bytes(header + arrays)


def write_pair(prefix, documents, dtype="uint16", style="megatron"):
    """Titan-OELLM leaves the last document boundary out."""
    boundaries = range(len(documents) + {"megatron": 1, "titan": 0}[style])
    write_index(prefix, [len(document) for document in documents], dtype, boundaries)
    np.array([token for document in documents for token in document], dtype).tofile(f"{prefix}.bin")
    return prefix


def read_pair(prefix):
    index = prefix.with_name(f"{prefix.name}.idx").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    tokens = np.fromfile(f"{prefix}.bin", next(name for name, known in TYPE_CODES.items() if known == code))
    lengths, offsets = (
        struct.unpack_from(f"<{count}i", index, 34),
        struct.unpack_from(f"<{count}q", index, 34 + 4 * count),
    )
    return [tokens[offset // tokens.itemsize :][:length].tolist() for length, offset in zip(lengths, offsets)]


def read_documents(folder):
    return [document for path in sorted(folder.glob("chunk_*.idx")) for document in read_pair(path.with_suffix(""))]


def read_texts(folder):
    """For the byte tokenizer. Each document must end in the EOS, and have no other."""
    documents = read_documents(folder)
    assert all(document[-1] == 256 for document in documents)
    return [bytes(document[:-1]).decode() for document in documents]


def contents(folder):
    """Every file under `folder`, apart from the indexes that reading leaves there."""
    paths = (path for path in folder.rglob("*") if path.is_file() and ".oellm-cache" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
