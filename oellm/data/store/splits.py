"""Tells which split of a dataset a file belongs to, by its name and by those of its folders."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from oellm import console
from oellm.errors import UserError

TRAIN = "train"
ALL_SPLITS = "all"
# A sure word names a split by itself. The others do so only beside a counterpart, as `dev` beside `train`.
_SURE_WORDS = {"train": TRAIN, "validation": "validation", "valid": "validation", "val": "validation", "test": "test"}
_WORDS = {**_SURE_WORDS, "training": TRAIN, "dev": "validation", "testing": "test", "eval": "test"}
# These say how a split is stored, not what it holds.
_FILLER_WORDS = {
    *("of", "part", "shard", "chunk", "split", "set", "data", "text", "document", "tokens"),
    *("json", "jsonl", "ndjson", "csv", "tsv", "txt", "raw", "md", "parquet", "arrow", "feather", "snappy"),
    *("gz", "gzip", "zst", "zstd", "bz", "xz", "zip", "tar", "tgz"),
}
_PUSHED_SHARD = re.compile(r"data/(\w+)-[0-9]{5}-of-[0-9]{5}[^/]*")  # As `push_to_hub` names its files.


class _Name(NamedTuple):
    """A file's or folder's name, taken apart: `wiki-train.0001.json` has the word `train` and the subject `wiki`."""

    word: str | None
    subject: tuple[str, ...]


def _take_apart(name: str) -> _Name:
    name = re.sub(r"-[0-9a-f]{16}\b", "", name.lower())  # A fingerprint.
    words = [word for word in re.findall(r"[^\W\d_]+", name) if word not in _FILLER_WORDS]
    split_words = [word for word in words if word in _WORDS]
    if len(split_words) != 1:
        return _Name(None, tuple(words))
    return _Name(split_words[0], tuple(word for word in words if word not in _WORDS))


def splits_of(paths: Sequence[PurePath]) -> list[str | None]:
    """Return the split of each path, which is relative to the dataset. None where the names tell of none.

    `test-0001.jsonl` and `test/` are splits. `blood-test.txt` is one only beside the like of `blood-train.txt`.
    """
    pushed = [_PUSHED_SHARD.fullmatch(path.as_posix()) for path in paths]
    pushed_splits: list[str | None] = [match[1] for match in pushed if match]
    if all(pushed) and TRAIN in pushed_splits:
        return pushed_splits
    return splits_of_names([path.parts for path in paths])


def splits_of_names(paths: Sequence[tuple[str, ...]]) -> list[str | None]:
    """Do as `splits_of`, for names that lie inside each other. The outermost one that is a split counts."""
    names = {part: _take_apart(part) for part in {part for path in paths for part in path}}
    splits_by_subject: dict[tuple[str, ...], set[str | None]] = defaultdict(set)
    for name in names.values():
        if name.word or name.subject:
            splits_by_subject[name.subject].add(_WORDS.get(name.word or ""))
    all_have_a_word = all(any(names[part].word in _SURE_WORDS for part in path) for path in paths)

    def split_of(path: tuple[str, ...]) -> str | None:
        for name in map(names.__getitem__, path):
            has_a_counterpart = len(splits_by_subject[name.subject]) > 1
            is_sure = name.word in _SURE_WORDS and (not name.subject or all_have_a_word)
            if name.word and (is_sure or has_a_counterpart):
                return _WORDS[name.word]
        return None

    return [split_of(path) for path in paths]


def usual_name(split: str) -> str:
    """Return the usual name of a split: `valid` and `dev` are `validation`."""
    return _WORDS.get(split.lower(), split)


def choose_splits(dataset: object, splits: Sequence[str], wanted: str | None) -> list[str]:
    """Return those of a dataset's `splits` that `--split` asks for."""
    if wanted == ALL_SPLITS:
        return list(splits)
    wanted = wanted or TRAIN
    chosen = [wanted]
    if wanted not in splits:
        chosen = [split for split in splits if usual_name(split) == usual_name(wanted)]
    if not chosen:
        raise UserError(f"{dataset} has no split {wanted}. Give --split, one of: {', '.join([*splits, ALL_SPLITS])}.")
    if others := [split for split in splits if split not in chosen]:
        console.note(f"{dataset}: reading the split {chosen[0]}, and not {', '.join(others)}.")
    return chosen


def has_split(splits: Sequence[str | None], wanted: str | None) -> bool:
    return wanted == ALL_SPLITS or usual_name(wanted or TRAIN) in {usual_name(split or TRAIN) for split in splits}


def in_split(dataset: object, splits: Sequence[str | None], wanted: str | None) -> list[bool]:
    """Tell for each file with these `splits` whether to read it. A file of no split is for training."""
    present = list(dict.fromkeys(split or TRAIN for split in splits))
    if wanted is None and len(present) <= 1:
        return [True] * len(splits)
    chosen = choose_splits(dataset, present, wanted)
    return [(split or TRAIN) in chosen for split in splits]
