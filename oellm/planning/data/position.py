"""Read the position in the data that a checkpoint or an allocation recorded, and find the data of a trained step."""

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
from oellm.planning.data.skipping import skipped_ranges
from oellm.planning.data.validation_keys import held_out_count
from oellm.planning.origin.origin import Origin
from oellm.run.allocations import allocation_of_step, read_allocations
from oellm.run.checkpoint_folder import Saved, read_saved
from oellm.run.folder import RunFolder

REPLAYED = "OELLM_REPLAYED_ALLOCATION"  # `reproduce` names a file with the record of the allocation that it replays.
_NO_READINGS: dict[str, Any] = {"by_key": [], "keys": {}, "mixes_rows": False, "validates_first_documents": False}


@dataclass(frozen=True)
class Position:
    """How far a run has read its data. `readings` and `held_out` are as a checkpoint stores them."""

    cursor: Cursor
    readings: dict[str, Any]
    held_out: str = ""

    def history(self, job: Job, dataset: Dataset) -> History:
        corpora = [source.corpus for source in dataset.sources.values()]
        positions = self.cursor.phase.positions_at(self.cursor.rows)
        return History(self.readings, positions, corpora, job["data.cache_dir"], self.held_out)


def starting_position(origin: Origin) -> Position:
    saved = origin.checkpoint
    if not saved:
        return Position(Cursor(), _NO_READINGS)
    if "readings" in saved.identity:
        return Position(saved.cursor, saved.identity["readings"], saved.identity["held_out"])
    readings = _readings_from_settings(saved.identity["sources"], saved.settings)
    return Position(saved.cursor, {**readings, "by_key": _unrecorded_ancestors(saved) + readings["by_key"]})


def _readings_from_settings(sources: Mapping[str, Mapping[str, Any]], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuild the readings of a run of the first release, which held out the last documents of each source."""
    paths = source_paths(settings)
    by_key = []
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
    """Rebuild the readings that ended with an ancestor of a first-release checkpoint, as far as those still exist."""
    found: list[list[Any]] = []
    visited = {saved.path}
    while saved.progress.parent:
        path = Path(saved.progress.parent["path"])
        if path in visited or not os.access(path, os.R_OK | os.X_OK):
            break
        visited.add(path)
        parent = read_saved(path)
        if not parent:
            break
        continued = {} if saved.progress.parent["model_only"] else _readings_by_name(saved)
        positions = parent.cursor.phase.positions_at(parent.cursor.rows)
        for name, reading in _readings_by_name(parent).items():
            is_continued = name in continued and {**continued[name], "paths": []} == {**reading, "paths": []}
            if positions.get(name) and not is_continued:
                generation = len(visited) - 1
                found.insert(0, [f"{name}#-{generation}", {**reading, "closed_at": positions[name]}])
        saved = parent
    return found


def _readings_by_name(saved: Saved) -> dict[str, dict[str, Any]]:
    return dict(_readings_from_settings(saved.identity["sources"], saved.settings)["by_key"])


def _timeline(allocation: Mapping[str, Any]) -> Timeline:
    start = Cursor.from_record(allocation["cursor"])
    settings = allocation["settings"]
    return Timeline(start, allocation["mix"], settings["training.global_batch_size"], skipped_ranges(settings))


def _position_in_allocation(allocation: Mapping[str, Any], step: int, eos_id: int | None) -> Position:
    """Return the position after `step`. A record without readings has no EOS either, so `eos_id` is today's."""
    sources = {name: {"digest": source["digest"], "eos_id": eos_id} for name, source in allocation["data"].items()}
    readings = allocation.get("readings") or _readings_from_settings(sources, allocation["settings"])
    return Position(_timeline(allocation).cursor_after(step), readings)


def is_replay() -> bool:
    return REPLAYED in os.environ


def earlier_use(tokenizer: Tokenizer, origin: Origin) -> Earlier:
    """Return how the data was used so far. A replay must not fail on a check that its run did not have to pass."""
    replayed = os.environ.get(REPLAYED)
    if origin.checkpoint:
        earlier = Earlier.of(origin.checkpoint.identity, is_resumed=origin.is_resume)
        return replace(earlier, is_lenient=True) if replayed else earlier
    if replayed:
        return Earlier.of_replay(read_json(Path(replayed)), tokenizer)
    return FRESH


def replayed_position(dataset: Dataset, step: int) -> Position | None:
    """Return the position after `step` in the allocation that `reproduce` replays, or None outside a replay."""
    path = os.environ.get(REPLAYED)
    if not path:
        return None
    return _position_in_allocation(read_json(Path(path)), step, _any_eos_id(dataset))


def _any_eos_id(dataset: Dataset) -> int | None:
    return next(iter(dataset.sources.values())).eos_id


def trained_step(
    job: Job, dataset: Dataset, run: RunFolder, parent: dict[str, Any] | None, step: int
) -> tuple[Dataset, Timeline] | None:
    """Return the sources, the mix and the batch size that `step` had, or None if it is not trained."""
    allocation = _allocation_that_trained(run, parent, step)
    if not allocation:
        return None
    history = _position_in_allocation(allocation, step - 1, _any_eos_id(dataset)).history(job, dataset)
    timeline = _timeline(allocation)
    settings = allocation["settings"]
    sources = {}
    for name, key in history.keys.items():
        if key not in timeline.cursor_after(step).phase.weights:
            continue
        source = history.source_if_there(key)
        if not source:
            problem = f'lacks the files of "{name}", which step {step} used. List it with weight 0.'
            raise job.error("data.sources", problem)
        sources[name] = source
    then = Dataset(
        sources, allocation["mix"], settings["training.seq_len"], settings["data.mask_eot_loss"], history.keys
    )
    return then, timeline


def _allocation_that_trained(run: RunFolder, parent: dict[str, Any] | None, step: int) -> dict[str, Any] | None:
    """Look in this run, and then in each ancestor whose steps it continues."""
    visited = {run.path}
    allocation = allocation_of_step(read_allocations(run), step)
    while not allocation and parent and not parent["model_only"]:
        run = RunFolder(Path(parent["path"]).parent.parent)
        if run.path in visited:
            return None
        visited.add(run.path)
        allocations = read_allocations(run)
        allocation = allocation_of_step(allocations, step)
        parent = allocations[0]["parent"] if allocations else None
    return allocation
