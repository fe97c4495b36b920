"""What may change in a run that has begun: its length while its past rates stay, and nothing once it is finished."""

from __future__ import annotations

import copy
import math
import shlex
from collections.abc import Iterator
from typing import Any

from oellm.config.comparison import changed_keys
from oellm.config.job import Job
from oellm.config.key import show
from oellm.config.overrides import as_flags
from oellm.config.schema import key_of
from oellm.data.loading.dataset import Dataset
from oellm.planning.length import STEP_TOKENS, STEPS, TOKENS, Rates, build_rates
from oellm.planning.origin.checkpoints import LOAD_PATH, MODEL_ONLY
from oellm.plugin_loading.plugin_file import Plugin
from oellm.run import checkpoint_folder as folder
from oellm.run.allocations import allocation_of_step, read_allocations
from oellm.run.checkpoint_folder import Saved
from oellm.run.folder import RunFolder

_COMPARED_STEPS = 1000


def length_key(job: Job) -> str:
    return TOKENS if job[TOKENS] else STEPS


def check_new_length(job: Job, rates: Rates, saved: Saved) -> None:
    """A schedule stretches with the run. Where that changes rates that were used, the rate would jump."""
    before = _job_then(job, saved)
    curve_keys = [f"lr_scheduler.{name}" for name in job.section("lr_scheduler")]
    is_edited = any(job[key] != before[key] for key in curve_keys if key != STEP_TOKENS)
    if is_edited or job[length_key(job)] == before[length_key(job)]:
        return
    old_rates = build_rates(before, saved.progress)
    moved = next(_steps_with_another_rate(old_rates, rates), None)
    if moved is None:
        return
    key, was = length_key(job), old_rates.rate_of_step(moved)
    raise job.error(
        key,
        f"= {job[key]} would change learning rates that the run has used, such as that of step {moved} from {was:.3g} "
        f"to {rates.rate_of_step(moved):.3g}. {_way_to_extend(job, old_rates, saved)}",
    )


def _job_then(job: Job, saved: Saved) -> Job:
    """With today's peak, so that only the shapes of the two curves can differ."""
    before = copy.copy(job)
    before.values = {**job.values, **saved.settings, "optimizer.lr": job["optimizer.lr"]}
    before.warnings, before.kept = [], set(before.values)
    return before


def _steps_with_another_rate(old: Rates, new: Rates) -> Iterator[int]:
    """The latest first. The curves are smooth inside their phases, so a sample of the steps shows any difference."""
    last, stride = old.start_step, max(1, math.ceil(old.start_position / _COMPARED_STEPS))
    if old.pace != new.pace:  # Earlier steps then lie at other places of the two curves, and the places are compared.
        new = Rates(new.schedule, last, new.start_position, old.pace)
    first = last - math.floor(old.start_position / old.pace) + 1
    for step in (*range(last, first - 1, -stride), *range(first, min(first + 3, last))):
        if not math.isclose(old.rate_of_step(step), new.rate_of_step(step), rel_tol=1e-9, abs_tol=1e-15):
            yield step


def _way_to_extend(job: Job, old: Rates, saved: Saved) -> str:
    decays_early = any(phase.name == "main" and phase.curve != "const" for phase in old.schedule.phases)
    last_unchanged = old.last_step_before("main" if decays_early else "cooldown")
    warm_steps = sum(phase.steps for phase in old.schedule.phases if phase.name == "warm")
    same_warm_up = {"lr_scheduler.warm_steps": warm_steps, "lr_scheduler.warm_ratio": 0}
    if last_unchanged is None or saved.cursor.step <= last_unchanged:
        return f"To keep the warm-up as it was, add {shlex.join(as_flags(same_warm_up))}."

    run = RunFolder(job["job.dump_folder"])
    earlier = [path for path in folder.step_folders(run.checkpoints) if folder.step_of(path) <= last_unchanged]
    flags: dict[str, Any] = {length_key(job): job[length_key(job)], "job.dump_folder": f"{run.path}-{job[STEPS]}"}
    if job["lr_scheduler.warm_ratio"]:
        flags |= same_warm_up
    if earlier:
        flags |= {LOAD_PATH: earlier[0], MODEL_ONLY: False}
        advice = "Branch from before the decay"
    else:
        flags |= {LOAD_PATH: saved.path, MODEL_ONLY: True}
        advice = "No checkpoint lies before the decay. This trains the weights on, for that length, with a new schedule"
    command = shlex.join(["oellm", "train", str(job.path), *as_flags(flags)])
    return f"To go on in this folder, edit [lr_scheduler] yourself. {advice}:\n  {command}"


def check_finished(job: Job, dataset: Dataset, plugin: Plugin | None, saved: Saved) -> None:
    """No step is left, so a changed setting could not take effect."""
    remedy = f"Restore it, raise {length_key(job)}, or give a new job.dump_folder."
    finished = f"the run is finished, and {saved.path} was trained with"
    if saved.cursor.step > job[STEPS]:
        key = length_key(job)
        raise job.error(key, f"= {job[key]} lies behind {saved.path}. Raise it, or give a new job.dump_folder.")
    for key in changed_keys(job, saved.settings):
        # Files may have moved, so their contents are compared. The keys that start a run are spent.
        if not key_of(key).names_files and not key.startswith("checkpoint."):
            raise job.error(key, f"is {show(job[key])}, but {finished} {show(saved.settings[key])}. {remedy}")

    trained_on = {source["digest"] for source in saved.identity["sources"].values()}
    is_new = any(source.corpus.digest not in trained_on for source in dataset.sources.values())
    is_mixed = len(job["data.sources"]) > 1 or len(saved.settings["data.sources"]) > 1
    if is_new or (is_mixed and _weights(job["data.sources"]) != _weights(saved.settings["data.sources"])):
        key = next(key for key in ("data.sources", "data.chunks_dir", "data.data_prefix") if job[key])
        raise job.error(key, f"has changed, but {finished} other data or weights. {remedy}")

    allocation = allocation_of_step(read_allocations(RunFolder(job["job.dump_folder"])), saved.cursor.step)
    if allocation and (allocation["plugin"] or {}).get("sha256") != (plugin.digest if plugin else None):
        raise job.error("job.plugin", f"has changed, but {finished} another text of it, or with none. {remedy}")


def _weights(sources: list[dict[str, Any]]) -> dict[str, float | None]:
    return {source["name"]: source.get("weight") for source in sources}
