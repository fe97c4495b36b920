"""A key that a job leaves open takes the value in the checkpoint that the run goes on from.

So a better default never changes a run that has begun, and a branch differs from its parent only where its job says so.
"""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping
from typing import Any

from oellm.config.job import Job
from oellm.config.key import Kept
from oellm.config.schema import DECLARED_LATER
from oellm.run.allocations import allocation_of_step, read_allocations
from oellm.run.checkpoint_folder import Saved
from oellm.run.folder import RunFolder

_SPLITS = tuple(f"parallelism.{kind}_parallel_degree" for kind in ("tensor", "pipeline", "expert"))
_VALIDATION_SETS = tuple(f"validation.{name}" for name in ("data_prefix", "data_source", "split_samples", "datasets"))


def keep_settings(job: Job, saved: Saved, is_branch: bool, ranks: int | None) -> None:
    job.stored, job.kept_from, job.has_begun = saved.settings, saved.path, not is_branch
    if is_branch and (job.is_titan_oellms or job.is_stock):  # Their open keys have their own project's defaults.
        return
    left_out = _left_out(job, saved.settings, is_branch, ranks)
    # A key that is younger than the checkpoint has a default that does what was done without it.
    stored = {**{name: key.default for name, key in job.keys.items()}, **saved.settings}
    for name, value in stored.items():
        is_known = name in job.keys or name.startswith(DECLARED_LATER)
        if is_known and not job.wrote(name) and not name.startswith(left_out):
            job.values[name] = copy.deepcopy(value)
            job.kept.add(name)


def keep_plugin(job: Job, saved: Saved, run: RunFolder | None) -> None:
    """The copy in the checkpoint's run is the text that trained it. It stands in for a file that is gone, too."""
    named = saved.settings["job.plugin"]
    is_gone = job.lies_in_a_run and job["job.plugin"] == named and not os.path.exists(named or "")
    if not named or (job.wrote("job.plugin") and not is_gone):
        return
    allocation = allocation_of_step(read_allocations(run), saved.cursor.step) if run else None
    if run and allocation and allocation["plugin"]:
        named = str(run.plugin_copy(allocation["plugin"]["name"], allocation["plugin"]["sha256"]))
    job["job.plugin"] = named
    job.kept.add("job.plugin")


def _left_out(job: Job, settings: Mapping[str, Any], is_branch: bool, ranks: int | None) -> tuple[str, ...]:
    applies = [Kept.ALWAYS]
    if not is_branch:
        applies.append(Kept.ON_RESUME)
    if not (is_branch and job["checkpoint.initial_load_model_only"]):
        applies.append(Kept.WITH_THE_STEP)
    if is_branch and _can_split_alike(job, settings, ranks):
        applies.append(Kept.IN_A_BRANCH_THAT_FITS)
    is_other_device = job["training.device"] != settings["training.device"]
    names = []
    for name, key in job.keys.items():
        is_replaced = any(map(job.wrote, key.replaced_by))
        if key.kept not in applies or is_replaced or (key.by_device and is_other_device):
            names.append(name)
    had_validation_set = any(settings[f"validation.{name}"] for name in ("data_prefix", "split_samples", "datasets"))
    if any(map(job.wrote, _VALIDATION_SETS)) and (is_branch or not had_validation_set):
        names.append("validation.enable")
    if is_branch and job["job.plugin"] and not settings["job.plugin"]:  # It may bring an optimiser.
        names.append("optimizer.name")
    if job.wrote("job.plugin") and not job["job.plugin"]:
        names += ["plugin.", "optimizer.name"] if settings["optimizer.name"] == "plugin" else ["plugin."]
    if job.wrote("model.name") and job["model.name"] != settings["model.name"]:
        names.append("model.")
    if job.wrote("model.flavor") and job["model.flavor"] != settings["model.flavor"]:
        names += [name for name in job.keys if name.startswith("model.") and name != "model.tokenizer_path"]
    return tuple(names)


def _can_split_alike(job: Job, settings: Mapping[str, Any], ranks: int | None) -> bool:
    """A model that its parent had to split over ranks needs that in a branch too, unless the job has its own split."""
    has_own_split = any(name.startswith("parallelism.") for name in job.origins)
    return not has_own_split and (ranks is None or ranks % math.prod(settings[name] for name in _SPLITS) == 0)
