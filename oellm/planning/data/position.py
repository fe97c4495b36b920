"""The place in the data that a checkpoint or an allocation recorded, and the rows of a step that is trained."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from oellm.config.job import Job
from oellm.data.loading.dataset import Dataset
from oellm.data.loading.mixing import Cursor, Timeline
from oellm.data.loading.readings import History, Reading, pack_numbers
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.files import read_json
from oellm.planning.data.agreement import FRESH, Earlier
from oellm.planning.data.opening import source_paths
from oellm.planning.data.validation import held_out_count
from oellm.run.allocations import allocation_of_step, read_allocations
from oellm.run.checkpoint_folder import Saved, read_saved
from oellm.run.folder import RunFolder

REPLAYED = "OELLM_REPLAYED_ALLOCATION"  # `reproduce` names a file with the record of the allocation that it replays.
NO_READINGS: dict[str, Any] = {"by_key": [], "keys": {}, "mixes_rows": False, "validates_first_documents": False}


@dataclass(frozen=True)
class Place:
    cursor: Cursor
    readings: dict[str, Any]
    held_out: str = ""

    def history(self, job: Job, dataset: Dataset) -> History:
        corpora = [source.corpus for source in dataset.sources.values()]
        positions = self.cursor.phase.positions_at(self.cursor.rows)
        return History(self.readings, positions, corpora, job["data.cache_dir"], self.held_out)


def place_of_checkpoint(saved: Saved) -> Place:
    if "readings" in saved.identity:
        return Place(saved.cursor, saved.identity["readings"], saved.identity["held_out"])
    readings = _readings_from_settings(saved.identity["sources"], saved.settings)
    return Place(saved.cursor, {**readings, "by_key": _unrecorded_ancestors(saved) + readings["by_key"]})


def _readings_from_settings(sources: Mapping[str, Mapping[str, Any]], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of a record that has no readings. Its run knew sources by name, and held out the last documents of each."""
    paths, by_key = source_paths(settings), []
    for name, source in sources.items():
        last = pack_numbers(np.arange(held_out_count(settings, name)))
        reading = new_reading(settings, paths.get(name, []), source["digest"], source["eos_id"])
        by_key.append([name, asdict(replace(reading, held_out=last, left_out=last))])
    return {
        "by_key": by_key,
        "keys": {name: name for name in sources},
        "mixes_rows": settings["data.packing"] == "best_fit",
        "validates_first_documents": True,
    }


def new_reading(settings: Mapping[str, Any], paths: list[str], digest: str, eos_id: int | None) -> Reading:
    return Reading(
        paths,
        digest,
        eos_id,
        min_doc_len=max(settings["data.min_doc_len"], 1),
        seq_len=settings["training.seq_len"],
        packing=settings["data.packing"],
        seed=settings["data.seed"],
    )


def _unrecorded_ancestors(saved: Saved) -> list[list[Any]]:
    """The readings that a checkpoint without a record did not go on with, as far as its ancestors still exist."""
    found: list[list[Any]] = []
    visited = {saved.path}
    while (origin := saved.progress.parent) and (path := Path(origin["path"])) not in visited:
        visited.add(path)
        if not (parent := _read_if_allowed(path)):
            break
        own = _readings_from_settings(saved.identity["sources"], saved.settings)["by_key"]
        positions = parent.cursor.phase.positions_at(parent.cursor.rows)
        for name, fields in _readings_from_settings(parent.identity["sources"], parent.settings)["by_key"]:
            goes_on = not origin["model_only"] and any(
                (other, {**now, "paths": []}) == (name, {**fields, "paths": []}) for other, now in own
            )
            if positions.get(name) and not goes_on:
                found.insert(0, [f"{name}#-{len(visited) - 1}", {**fields, "closed_at": positions[name]}])
        saved = parent
    return found


def _read_if_allowed(path: Path) -> Saved | None:
    return read_saved(path) if os.access(path, os.R_OK | os.X_OK) else None


def _timeline(allocation: Mapping[str, Any]) -> Timeline:
    start = Cursor.from_record(allocation["cursor"])
    return Timeline(start, allocation["mix"], allocation["settings"]["training.global_batch_size"])


def _place_of_allocation(allocation: Mapping[str, Any], step: int, eos_id: int | None) -> Place:
    """After `step`. A record without readings has no EOS either, so that is today's."""
    sources = {name: {"digest": source["digest"], "eos_id": eos_id} for name, source in allocation["data"].items()}
    readings = allocation.get("readings") or _readings_from_settings(sources, allocation["settings"])
    return Place(_timeline(allocation).cursor_after(step), readings)


def earlier_use(tokenizer: Tokenizer, resumes: Saved | None, parent: Saved | None) -> Earlier:
    """A replay must not fail on a check that its run did not have to pass."""
    replayed = os.environ.get(REPLAYED)
    if saved := resumes or parent:
        earlier = Earlier.of(saved.identity, is_resumed=bool(resumes))
        return replace(earlier, is_lenient=True) if replayed else earlier
    return Earlier.of_replay(read_json(Path(replayed)), tokenizer) if replayed else FRESH


def replayed_place(dataset: Dataset, step: int) -> Place | None:
    if not (path := os.environ.get(REPLAYED)):
        return None
    return _place_of_allocation(read_json(Path(path)), step, _any_eos_id(dataset))


def _any_eos_id(dataset: Dataset) -> int | None:
    return next(iter(dataset.sources.values())).eos_id


def trained_step(
    job: Job, dataset: Dataset, run: RunFolder, parent: dict[str, Any] | None, step: int
) -> tuple[Dataset, Timeline] | None:
    """The sources, the mix and the batch size that `step` had in this run, or in one of which it is a whole branch."""
    visited = {run.path}
    while not (allocation := allocation_of_step(read_allocations(run), step)):
        if not parent or parent["model_only"] or (run := RunFolder(Path(parent["path"]).parent.parent)).path in visited:
            return None
        visited.add(run.path)
        parent = next((entry["parent"] for entry in read_allocations(run)), None)

    history = _place_of_allocation(allocation, step - 1, _any_eos_id(dataset)).history(job, dataset)
    timeline, settings, sources = _timeline(allocation), allocation["settings"], {}
    for name, key in history.keys.items():
        if key not in timeline.cursor_after(step).phase.weights:
            continue
        if not (source := history.source_if_there(key)):
            raise job.error(
                "data.sources", f'lacks the files of "{name}", which step {step} used. List it with weight 0.'
            )
        sources[name] = source
    then = Dataset(
        sources, allocation["mix"], settings["training.seq_len"], settings["data.mask_eot_loss"], history.keys
    )
    return then, timeline
