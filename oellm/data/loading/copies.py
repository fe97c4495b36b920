"""Finds documents again: in the same token file under any name, or as the same text in other files.

This keeps held-out text out of training. Text that one file, or one folder of chunks, holds twice is that corpus's own
matter and counts as no copy.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from oellm import console
from oellm.data.loading.dataset import Source
from oellm.data.loading.documents import Documents, Pieces
from oellm.data.store.cache import Arrays, cached_arrays, open_array
from oellm.data.store.corpus import Corpus, TokenFile

# A mark is a document's fingerprint, which serves even when its file is gone. Checkpoints store marks. The fields are
# the file's id, the document's offset there, its length, its middle token, and a hash of its first HASHED_TOKENS.
MARK = np.dtype([("file", "<u8"), ("start", "<i8"), ("length", "<i4"), ("middle", "<i4"), ("text", "<u8")])
HASHED_TOKENS = 1 << 16
# The indexes give the documents of the right length, and one token of each must then be read from the disk.
SAMPLE_READS = 50_000
READS_AT_ONCE = 1 << 20


class Found(NamedTuple):
    """The result of a search for marks in a source."""

    documents: np.ndarray  # Their numbers in the source.
    texts: np.ndarray  # The `text` of the mark that each one matches.
    sought: np.ndarray  # The numbers of the marks that were looked for in all of the source.


def file_id(file: TokenFile) -> str:
    return file.bin_sha256[:16]


def file_ids(corpus: Corpus) -> list[str]:
    return [file_id(file) for file in corpus.files]


def group_numbers(corpus: Corpus) -> np.ndarray:
    """Return for each file a number that it shares with the other chunks of its folder."""
    names = [file.prefix.parent if file.prefix.name.startswith("chunk_") else file.prefix for file in corpus.files]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return np.array([numbers[name] for name in names])


def _id_numbers(corpus: Corpus) -> np.ndarray:
    return np.array([int(name, 16) for name in file_ids(corpus)], np.uint64)


def _positions(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return where in `values` each of `wanted` is, or -1."""
    if not len(values):
        return np.full(len(wanted), -1)
    order = np.argsort(values, kind="stable")
    nearest = order[np.searchsorted(values[order], wanted).clip(max=len(values) - 1)]
    return np.where(values[nearest] == wanted, nearest, -1)


def same_documents(source: Source, other: Source) -> np.ndarray:
    """Return for each document of `source` its number in `other` if that has the same file, and -1 otherwise."""
    documents = source.documents()
    others = other.documents()
    if source.index.name == other.index.name:
        return np.arange(len(documents.lengths))
    files, starts = documents.places(np.arange(len(documents.lengths)))
    other_files = _positions(_id_numbers(other.corpus), _id_numbers(source.corpus))[files]
    starts_in_other = np.where(other_files < 0, -1, others.file_starts[other_files] + starts)
    return _positions(others.starts, starts_in_other)


def _middle_tokens(documents: Documents, numbers: np.ndarray) -> np.ndarray:
    tokens = np.empty(len(numbers), np.int32)
    middles = (documents.lengths[numbers] - 1) // 2
    documents.copy(Pieces(np.arange(len(numbers)), numbers, middles, np.ones(len(numbers), np.int64)), tokens)
    return tokens


def _text_hashes(documents: Documents, numbers: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(numbers), np.uint64)
    for first in range(0, len(numbers), 256):
        some = numbers[first : first + 256]
        lengths = np.minimum(documents.lengths[some], HASHED_TOKENS).astype(np.int64)
        tokens = np.empty(lengths.sum(), "<i4")
        ends = np.cumsum(lengths)
        documents.copy(Pieces(ends - lengths, some, np.zeros_like(some), lengths), tokens)
        digests = b"".join(hashlib.sha256(text.tobytes()).digest()[:8] for text in np.split(tokens, ends[:-1]))
        hashes[first : first + len(some)] = np.frombuffer(digests, "<u8")
    return hashes


def mark(source: Source, numbers: np.ndarray) -> np.ndarray:
    """Return the marks of these documents."""
    documents = source.documents()
    marks = np.empty(len(numbers), MARK)
    files, marks["start"] = documents.places(numbers)
    marks["file"] = _id_numbers(source.corpus)[files]
    marks["length"] = documents.lengths[numbers]
    marks["middle"] = _middle_tokens(documents, numbers)
    marks["text"] = _text_hashes(documents, numbers)
    return marks


def mark_sample(source: Source, count: int) -> np.ndarray:
    """Return the marks of the first documents. An index is in random order, so they are a fair sample."""
    return mark(source, np.arange(min(count, len(source.documents().lengths))))


def find(marks: np.ndarray, source: Source) -> Found:
    """Find all the marked documents in `source`. It is searched for their texts only if a sample shows one."""
    return _cached(marks, source, is_thorough=True)


def share_in(marks: np.ndarray, source: Source) -> float:
    """Return the share of the marked tokens that `source` has, judged by as many marks as a few reads allow."""
    found = _cached(marks, source, is_thorough=False)
    sought = marks[found.sought]
    return float(np.average(np.isin(sought["text"], found.texts), weights=sought["length"]))


def _cached(marks: np.ndarray, source: Source, is_thorough: bool) -> Found:
    if not len(marks):
        return Found(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.int64))
    groups = group_numbers(source.corpus).tolist()
    key = [source.index.name, groups, hashlib.sha256(marks.tobytes()).hexdigest(), is_thorough]
    folder = cached_arrays(source.corpus.cache, "copies", key, lambda: _search(marks, source, is_thorough))
    return Found(*(open_array(folder, column) for column in Found._fields))


def _search(marks: np.ndarray, source: Source, is_thorough: bool) -> Arrays:
    """Build a `Found`. The texts of a cheap sample are sought first, and all the others only if that finds a copy."""
    documents = source.documents()
    sought = _affordable(marks, documents)
    copies = _by_text(marks[sought], source, most_reads=READS_AT_ONCE)
    if is_thorough and copies:
        sought = np.arange(len(marks))
        copies = _by_text(marks, source, most_reads=None)
    copies |= _by_place(marks, source)
    numbers = np.array(sorted(copies), np.int64)
    return {"documents": numbers, "texts": np.array([copies[n] for n in numbers.tolist()], np.uint64), "sought": sought}


def _affordable(marks: np.ndarray, documents: Documents) -> np.ndarray:
    """Choose the longest marks, whose lengths few documents have: as many as `SAMPLE_READS` allows."""
    lengths, counts = np.unique(documents.lengths[np.isin(documents.lengths, marks["length"])], return_counts=True)
    reads = np.cumsum(counts[::-1])  # To check each length and all longer ones, from the longest down.
    too_many = lengths[::-1][reads > SAMPLE_READS]
    least = 0
    if len(too_many):
        least = min(too_many[0] + 1, marks["length"].max())
    return np.flatnonzero(marks["length"] >= least)


def _by_place(marks: np.ndarray, source: Source) -> dict[int, int]:
    """Find the marked documents in their own files. Return the hash of each one's text, by its number."""
    documents = source.documents()
    text_at: dict[int, int] = {}
    for file_start, number in zip(documents.file_starts.tolist(), _id_numbers(source.corpus)):
        own = marks[marks["file"] == number]
        text_at.update(zip((own["start"] + file_start).tolist(), own["text"].tolist()))
    numbers = np.flatnonzero(np.isin(documents.starts, list(text_at)))
    return {number: text_at[start] for number, start in zip(numbers.tolist(), documents.starts[numbers].tolist())}


def _outlines(lengths: np.ndarray, middle_tokens: np.ndarray) -> np.ndarray:
    """Put both into one number. It rules out most documents before their whole texts are read."""
    return (lengths.astype(np.int64) << 32) | middle_tokens


def _by_text(marks: np.ndarray, source: Source, most_reads: int | None) -> dict[int, int]:
    """Find the marked texts in other files than their own. Return the hash of each one, by its document's number."""
    documents = source.documents()
    groups = group_numbers(source.corpus)
    ids = _id_numbers(source.corpus)
    if groups.max() == 0:  # The source is one group of files, so a mark from these can have no copy in it.
        marks = marks[~np.isin(marks["file"], ids)]
    candidates = np.flatnonzero(np.isin(documents.lengths, marks["length"]))[:most_reads]
    if len(candidates) > READS_AT_ONCE:
        console.note(f"{source.corpus.files[0].prefix.parent} has copies of held-out text. Looking for all of them.")
    outlines = _outlines(marks["length"], marks["middle"])
    copies: dict[int, int] = {}
    for first in range(0, len(candidates), READS_AT_ONCE):
        numbers = candidates[first : first + READS_AT_ONCE]
        numbers = numbers[np.argsort(documents.starts[numbers])]  # The disk is read from front to back.
        middles = _middle_tokens(documents, numbers)
        numbers = numbers[np.isin(_outlines(documents.lengths[numbers], middles), outlines)]
        texts = _text_hashes(documents, numbers)
        files, _ = documents.places(numbers)
        group_of = groups[files]
        for group in np.unique(group_of).tolist():
            from_elsewhere = marks[~np.isin(marks["file"], ids[groups == group])]
            is_copy = (group_of == group) & np.isin(texts, from_elsewhere["text"])
            copies.update(zip(numbers[is_copy].tolist(), texts[is_copy].tolist()))
    return copies
