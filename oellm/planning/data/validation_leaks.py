"""Refuse validation files that hold training data, be it the run's own or an ancestor's. Torch-free."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from oellm.config.job import Job
from oellm.data.loading import copies
from oellm.data.loading.dataset import Dataset, Source
from oellm.data.loading.readings import History, unpack
from oellm.evaluation.validation_set import ValidationSet
from oellm.planning.data.validation import set_error

SAMPLE_DOCUMENTS = 256
MOST_SHARED = 1 / 3  # Of the tokens. Honest splits of a corpus share some text too.


def check_unseen(job: Job, sets: Sequence[ValidationSet], dataset: Dataset, history: History) -> None:
    for found in sets:
        if found.is_held_out:
            continue
        (own,) = found.sources
        marks = copies.mark_sample(own, SAMPLE_DOCUMENTS)
        if problem := _in_training(own, marks, dataset) or _in_earlier_training(own, marks, history):
            remedy = 'Name other files, or hold documents out with data_source = "split".'
            raise set_error(job, found.name, "data_prefix", f"{problem}. {remedy}")


def _in_training(own: Source, marks: np.ndarray, dataset: Dataset) -> str | None:
    trained_on = {file.bin_sha256: file for source in dataset.sources.values() for file in source.corpus.files}
    for file in own.corpus.files:
        if file.tokens and (twin := trained_on.get(file.bin_sha256)):
            return f"holds the training data {twin.prefix}"
    shares = {name: copies.share_in(marks, source) for name, source in dataset.sources.items()}
    if (share := min(sum(shares.values()), 1)) < MOST_SHARED:
        return None
    names = ", ".join(f'"{name}"' for name in shares if shares[name])
    return f"is largely training data: about {share:.0%} of it is in {names}"


def _in_earlier_training(own: Source, marks: np.ndarray, history: History) -> str | None:
    keys = [key for key in history.begun() if key not in history.keys.values()]
    sharing = history.sharing_files(own.corpus, keys)
    for key in keys:
        reading = history.readings[key]
        if key in sharing or reading.digest == own.corpus.digest:
            share = 1.0
        elif source := history.source_if_there(key):
            share = copies.share_in(marks, source)
        else:
            share = copies.share_in(unpack(reading.sample), own) if reading.sample else 0
        if share >= MOST_SHARED:
            return f"holds data that the weights were trained on earlier, from {', '.join(reading.paths) or key}"
    return None
