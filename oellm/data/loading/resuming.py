"""Fit a job's sources to what was read before: which documents they hold out, and where each one goes on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from oellm.data.loading import copies, hold_out
from oellm.data.loading.dataset import Source
from oellm.data.loading.read_tokens import read_by
from oellm.data.loading.readings import (
    SEQUENCE_FIELDS,
    FilesGoneError,
    History,
    Reading,
    pack_numbers,
    unpack,
    unpack_numbers,
)

# Unread documents may have been read as copies in other files. The search for enough others tries these multiples.
TRIES = (1, 8, 64)


def earlier_keys(wanted: Mapping[str, Reading], history: History) -> dict[str, str]:
    """For each source that has one, the reading of the same documents, whatever its name and the order of its files."""
    keys: dict[str, str] = {}
    open_keys = [key for key in reversed(history.readings) if _can_resume(key, history)]
    own_first = [(name, history.keys[name]) for name in wanted if name in history.keys]
    for name, key in own_first + [(name, key) for name in wanted for key in open_keys]:
        now, was = wanted[name], history.readings[key]
        is_same = (sorted(now.files), now.eos_id, now.min_doc_len) == (sorted(was.files), was.eos_id, was.min_doc_len)
        if is_same and name not in keys and key not in keys.values() and history.has_files(key):
            keys[name] = key
    return keys


def _can_resume(key: str, history: History) -> bool:
    """A source that left the job may come back, unless another has read its files since."""
    if key in history.keys.values():
        return True
    keys, files = list(history.readings), set(history.readings[key].files)
    later = [history.readings[other] for other in keys[keys.index(key) + 1 :] if history.sequences(other)]
    return not history.readings[key].closed_at and all(files.isdisjoint(other.files) for other in later)


def choose_held_out(whole: Source, count: int, own: np.ndarray, history: History) -> np.ndarray:
    """Up to `count` documents that nothing has read. Those that were held out before come first, led by `own`."""
    if not count:
        return np.empty(0, np.int64)
    elsewhere = np.setdiff1d(copies.find(history.held_out, whole).documents, own)[::-1]
    _, distinct = np.unique(copies.mark(whole, elsewhere)["text"], return_index=True)
    before = np.concatenate([own, elsewhere[np.sort(distinct)]])
    chosen = _without_read_copies(whole, before, history)[:count]
    if len(chosen) == count:
        return chosen
    is_free = ~_read_in_place(whole, history)
    is_free[own] = is_free[elsewhere] = False
    free, missing = np.flatnonzero(is_free)[::-1], count - len(chosen)
    for multiple in TRIES:
        more = _without_read_copies(whole, free[: multiple * missing], history)[:missing]
        if len(more) == missing:
            break
    return np.concatenate([chosen, more])


def _read_in_place(whole: Source, history: History) -> np.ndarray:
    """For each document, whether it was read from the same file, or may have been."""
    is_read = np.zeros(hold_out.count_documents(whole), bool)
    sharing = history.sharing_files(whole.corpus, history.begun())
    for key in history.begun():
        if not (source := history.source_if_there(key)):
            is_read |= _suspects(whole, history.readings[key])
        elif key in sharing:
            numbers = copies.same_documents(whole, source)
            is_read |= (numbers >= 0) & read_by(source, history.sequences(key)).documents()[numbers]
    return is_read


def _suspects(whole: Source, gone: Reading) -> np.ndarray:
    """Without all its files, nobody can tell what a reading has read: any document that it may have had counts."""
    files, _ = whole.documents().places(np.arange(hold_out.count_documents(whole)))
    is_shared = np.isin(copies.file_ids(whole.corpus), gone.files)[files]
    if gone.files:
        is_rewritten = not is_shared[copies.find(unpack(gone.sample), whole).documents].all()
    else:
        prefixes = [file.prefix for file in whole.corpus.files]
        is_rewritten = any(str(path) in gone.paths for prefix in prefixes for path in (prefix, prefix.parent))
    return is_shared | is_rewritten


def _without_read_copies(whole: Source, numbers: np.ndarray, history: History) -> np.ndarray:
    if not history.begun():
        return numbers
    marks = copies.mark(whole, numbers)
    is_read = np.zeros(len(numbers), bool)
    for key in history.begun():
        if (source := history.source_if_there(key)) and len((found := copies.find(marks, source)).documents):
            texts = found.texts[read_by(source, history.sequences(key)).documents()[found.documents]]
            is_read |= np.isin(marks["text"], texts)
    return numbers[~is_read]


def with_hold_out(reading: Reading, whole: Source, held_out: np.ndarray, left_out: np.ndarray) -> Reading:
    held_out, left_out = (hold_out.from_the_end(whole, numbers) for numbers in (held_out, left_out))
    return replace(reading, held_out=pack_numbers(held_out), left_out=pack_numbers(np.unique(left_out)))


def resume_reading(key: str, wanted: Reading, history: History) -> bool:
    """Let the reading `key` go on, if it gives the sequences that are wanted."""
    was = history.readings[key]
    if any(getattr(was, name) != getattr(wanted, name) for name in SEQUENCE_FIELDS):
        return False
    if not np.array_equal(unpack_numbers(was.left_out), unpack_numbers(wanted.left_out)):
        return False
    try:
        history.source(key)
    except FilesGoneError:
        return False
    history.readings[key] = replace(was, paths=wanted.paths, held_out=wanted.held_out)
    return True


def after_earlier_readings(wanted: Reading, whole: Source, history: History) -> Reading:
    """It begins with what they left unread. Where that cannot be worked out, at least its order is new."""
    earlier = history.sharing_files(whole.corpus, history.begun())
    follows = {key: history.sequences(key) for key in earlier if history.source_if_there(key)}
    return replace(wanted, generation=len(earlier), follows=follows)
