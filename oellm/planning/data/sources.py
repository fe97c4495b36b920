"""A run's data: its sources, its validation sets, and the place from which it goes on. Torch-free."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oellm.config.job import Job
from oellm.data.loading import copies, hold_out, resuming
from oellm.data.loading.dataset import Dataset, Source
from oellm.data.loading.mixing import Cursor
from oellm.data.loading.readings import History, Reading, pack, unpack_numbers
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.errors import UserError
from oellm.evaluation.validation_set import ValidationSet
from oellm.planning.data import validation
from oellm.planning.data.opening import open_dataset, source_paths
from oellm.planning.data.position import (
    NO_READINGS,
    Place,
    earlier_use,
    new_reading,
    place_of_checkpoint,
    replayed_place,
)
from oellm.planning.data.validation_leaks import check_unseen
from oellm.planning.origin.checkpoints import ELSEWHERE, LOAD_PATH, MODEL_ONLY
from oellm.run.checkpoint_folder import Progress, Saved

RESTART = "checkpoint.initial_restart_data"


@dataclass(frozen=True)
class DataPlan:
    dataset: Dataset
    validation_sets: list[ValidationSet]
    start: Progress
    identity: dict[str, Any]  # What a checkpoint records of the data.


def plan_data(
    job: Job, tokenizer: Tokenizer, vocab_size: int, start: Progress, resumes: Saved | None, parent: Saved | None
) -> DataPlan:
    saved = resumes or parent
    earlier = earlier_use(tokenizer, resumes, parent)
    dataset = open_dataset(job, tokenizer, vocab_size, earlier, job.warnings)
    paths = source_paths(job.values)
    job["data.sources"] = [{**entry, "path": paths[entry["name"]]} for entry in job["data.sources"]]
    validation.settle_keys(job, dataset, saved)
    restarts = _settle_restart(job, resumes, parent)

    replayed = replayed_place(dataset, start.cursor.step)
    place = replayed or (place_of_checkpoint(saved) if saved else Place(Cursor(), NO_READINGS))
    has_begun = bool(resumes or replayed)
    history = place.history(job, dataset)
    known_keys = set(history.readings)

    fitting = _Fitting(job, dataset, history, saved, has_begun)
    if resumes and not replayed:
        fitting.check_same_data(resumes)
    held_out = fitting.hold_out()
    history.keys = {name: fitting.key_of(name, restarts and not replayed) for name in dataset.sources}
    dataset = replace(dataset, sources={name: history.source(key) for name, key in history.keys.items()})
    dataset = dataset.with_keys(history.keys)

    # A run that began under these two older rules keeps them.
    continues = has_begun or bool(parent and not job[MODEL_ONLY])
    mixes_rows = continues and place.readings["mixes_rows"]
    first_documents = has_begun and place.readings["validates_first_documents"]
    if not mixes_rows:
        dataset = dataset.mixed_by_tokens()
    sets = validation.open_sets(job, dataset, held_out, tokenizer, earlier, first_documents)
    has_same_sets = bool(resumes and not validation.names_other_sets(job, resumes))
    if resumes and has_same_sets:
        validation.check_same_files(job, sets, resumes)
    if not has_same_sets or set(history.readings) != known_keys:
        check_unseen(job, sets, dataset, history)

    sources = {name: {"digest": each.corpus.digest, "eos_id": each.eos_id} for name, each in dataset.sources.items()}
    identity = {
        "sources": {**_sources_that_left(saved if continues else None, sources), **sources},
        "readings": {**history.record(), "mixes_rows": mixes_rows, "validates_first_documents": first_documents},
        "held_out": pack(history.held_out),
        "validation": validation.file_digests(sets),
    }
    return DataPlan(dataset, sets, replace(start, cursor=replace(place.cursor, step=start.cursor.step)), identity)


def _settle_restart(job: Job, resumes: Saved | None, parent: Saved | None) -> bool:
    if not parent:
        if not resumes and not job[LOAD_PATH]:
            job.warn_if_changed(RESTART, f"without {LOAD_PATH}")
        return False
    if not job.wrote(RESTART) or job[RESTART] is None:
        job[RESTART] = job[MODEL_ONLY] and (job.wrote("data.seed") or job.is_titan_oellms)
    return job[RESTART]


def _sources_that_left(saved: Saved | None, sources: dict[str, Any]) -> dict[str, Any]:
    """They stay listed, because the model was trained on them."""
    earlier = saved.identity["sources"] if saved else {}
    return {name: source for name, source in earlier.items() if source not in sources.values()}


class _Fitting:
    """Gives each source of the job its reading. Documents are held out first, since that decides what is left."""

    def __init__(self, job: Job, dataset: Dataset, history: History, saved: Saved | None, has_begun: bool) -> None:
        self._job, self._history, self._saved, self._has_begun = job, history, saved, has_begun
        self._wholes, self._wanted, paths = dict(dataset.sources), {}, source_paths(job.values)
        for name, source in dataset.sources.items():
            reading = new_reading(job.values, paths[name], source.corpus.digest, source.eos_id)
            self._wanted[name] = replace(reading, files=copies.file_ids(source.corpus))
        self._keys = resuming.earlier_keys(self._wanted, history)
        for name, key in self._keys.items():  # Files that are listed in another order keep the one that they had.
            was = history.readings[key]
            self._wanted[name] = replace(self._wanted[name], digest=was.digest, files=was.files)
            self._wholes[name] = history.all_documents(key)

    def check_same_data(self, saved: Saved) -> None:
        for name, whole in self._wholes.items():
            key = self._history.keys.get(name)
            if key and name not in self._keys and key not in self._keys.values():
                raise UserError(
                    f'{self._job.path}: the data "{name}" in {whole.corpus.files[0].prefix.parent} is not what '
                    f"{saved.path} was trained on (its tokens or its EOS differ). {ELSEWHERE} "
                    "To go on with other data, list it under a new name in data.sources."
                )
            now, was = validation.held_out_count(self._job.values, name), len(self._before(name, "held_out"))
            if name in self._keys and now != was:
                change = f'holds out {now} documents of "{name}", and {saved.path} held out {was}'
                raise validation.split_error(self._job, f"{change}. Restore it, or make a branch.")

    def hold_out(self) -> dict[str, Source]:
        """Returns what each source gives to validation. No source trains on those, or on any held out before."""
        chosen = {name: self._choose(name) for name in self._wholes}
        new_marks = [np.empty(0, copies.MARK)]
        for name, whole in self._wholes.items():
            if not self._is_settled(name):
                new_marks.append(self._history.add_held_out(copies.mark(whole, chosen[name])))
        for name, whole in self._wholes.items():
            marks = np.concatenate(new_marks) if self._is_settled(name) else self._history.held_out
            left_out = np.concatenate(
                [chosen[name], self._before(name, "left_out"), copies.find(marks, whole).documents]
            )
            if len(np.unique(left_out)) == hold_out.count_documents(whole):
                problem = f'leaves "{name}" nothing to train on: its text is all held out, here or by another source'
                raise validation.split_error(self._job, f"{problem} or run. Hold out fewer documents, or drop it.")
            self._wanted[name] = resuming.with_hold_out(self._wanted[name], whole, chosen[name], left_out)
        return {name: hold_out.only(whole, chosen[name]) for name, whole in self._wholes.items() if len(chosen[name])}

    def key_of(self, name: str, restarts: bool) -> str:
        whole, key = self._wholes[name], self._keys.get(name)
        if key and not restarts and resuming.resume_reading(key, self._wanted[name], self._history):
            return key
        reading: Reading = self._wanted[name].with_files_of(whole)
        if not restarts:
            reading = resuming.after_earlier_readings(reading, whole, self._history)
        if len(reading.follows) < reading.generation:
            self._job.warnings.append(
                f'{self._job.path}: some token files that were once read together with "{name}" are gone, so what '
                "was read of it cannot be worked out. It goes on in a new order."
            )
        return self._history.add(name, reading)

    def _is_settled(self, name: str) -> bool:
        """A run that has begun keeps the documents that it holds out, and those that it trains on."""
        return self._has_begun and name in self._keys

    def _before(self, name: str, field: str) -> np.ndarray:
        packed = getattr(self._history.readings[self._keys[name]], field) if name in self._keys else ""
        return hold_out.from_the_end(self._wholes[name], unpack_numbers(packed))

    def _choose(self, name: str) -> np.ndarray:
        count, own = validation.held_out_count(self._job.values, name), self._before(name, "held_out")
        if self._is_settled(name) and len(own) == count:
            return own
        chosen = resuming.choose_held_out(self._wholes[name], count, own, self._history)
        if len(chosen) < count:
            assert self._saved
            raise validation.split_error(
                self._job,
                f'holds out {count} documents of "{name}", but only {len(chosen)} are known not to be in what '
                f"{self._saved.path} was trained on. Hold out fewer, or validate on files of their own.",
            )
        return chosen
