"""What token files hold, and what a step of a job trains on, as plain values for `data inspect`."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from oellm.data.loading.dataset import Dataset
from oellm.data.loading.loader import Loader
from oellm.data.loading.mixing import Timeline
from oellm.data.store.indexed import bin_path, read_index
from oellm.data.store.mapping import map_file
from oellm.data.store.prefixes import find_files
from oellm.data.store.splits import ALL_SPLITS


def describe_files(paths: Sequence[str], samples: int, seed: int) -> dict[str, Any]:
    """Reads the indexes and the samples alone, and writes nothing."""
    prefixes, manifests = find_files(paths, split=ALL_SPLITS)
    documents_of_length: Counter[int] = Counter()
    counts, dtypes = [], set()
    for index in map(read_index, prefixes):
        lengths, repeats = np.unique(index.lengths, return_counts=True)
        documents_of_length.update(dict(zip(lengths.tolist(), repeats.tolist())))
        counts.append(len(index.lengths))
        dtypes.add(index.dtype)
    documents, file_ends = sum(counts), np.cumsum(counts)
    chosen = np.array(sorted(random.Random(seed).sample(range(documents), min(samples, documents))), np.int64)
    files, shown = np.searchsorted(file_ends, chosen, side="right"), []
    for file in np.unique(files).tolist():
        index = read_index(prefixes[file])
        tokens = map_file(bin_path(prefixes[file]), index.dtype)
        for number in (chosen[files == file] - (file_ends[file] - counts[file])).tolist():
            ids = tokens[index.starts[number] :][: index.lengths[number]].tolist()
            shown.append({"file": str(bin_path(prefixes[file])), "document": number, "ids": ids})
    tokenizers = {m["tokenizer"]["digest"]: m["tokenizer"] for m in manifests.values() if m["tokenizer"]}
    return {
        "files": len(prefixes),
        "documents": documents,
        "tokens": sum(length * count for length, count in documents_of_length.items()),
        "dtypes": sorted(dtypes),
        "tokenizers": list(tokenizers.values()),
        "eos_ids": sorted({manifest["eos_id"] for manifest in manifests.values()} - {None}),
        "lengths": _quantiles(documents_of_length),
        "histogram": _histogram(documents_of_length),
        "samples": shown,
    }


def _quantiles(documents_of_length: Counter[int]) -> dict[str, int]:
    """Each is the least length that this share of the documents does not exceed."""
    lengths = sorted(documents_of_length)
    if not lengths:
        return {}
    up_to = np.cumsum([documents_of_length[length] for length in lengths])
    percents = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    return {name: lengths[np.searchsorted(100 * up_to, percent * up_to[-1])] for name, percent in percents.items()}


def _histogram(documents_of_length: Counter[int]) -> list[dict[str, int]]:
    """Bins that double in width, each with both its bounds."""
    documents: Counter[int] = Counter()
    tokens: Counter[int] = Counter()
    for length, count in documents_of_length.items():
        documents[length.bit_length()] += count
        tokens[length.bit_length()] += count * length
    return [
        {"from": 2**bits // 2, "to": 2**bits - 1, "documents": documents[bits], "tokens": tokens[bits]}
        for bits in range(min(documents, default=0), max(documents, default=-1) + 1)
    ]


def describe_step(dataset: Dataset, timeline: Timeline, step: int) -> list[dict[str, Any]]:
    """The sequences of the global batch as the model gets them, and where each piece of them is stored."""
    loader, width = Loader(dataset, timeline), dataset.seq_len + 1
    sequences: list[dict[str, Any]] = [{"row": number} for number in range(timeline.global_batch_size)]
    for draw, pieces in loader.pieces(step):
        (documents, packing), files = loader.sources[draw.source], dataset.sources[draw.source].corpus.files
        for number, source_sequence in zip(draw.which.tolist(), draw.sequences.tolist()):
            sequences[number].update(source=draw.source, epoch=packing.epoch_of(source_sequence) + 1, pieces=[])
        located = (pieces.place, pieces.length, *documents.locate(pieces))
        for place, length, file, start, stored in sorted(zip(*(column.tolist() for column in located))):
            piece = {"file": str(bin_path(files[file].prefix)), "first_token": start, "tokens": stored}
            sequences[place // width]["pieces"].append({**piece, "eos_added": stored < length})
    for sequence, inputs, labels, positions in zip(sequences, *(array.tolist() for array in loader.read(step))):
        sequence.update(inputs=inputs, labels=labels, positions=positions)
    return sequences
