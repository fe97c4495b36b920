"""Check a change to a run that has begun. It may grow if its past learning rates stay. A finished one may only grow."""

from __future__ import annotations

import math
import shlex
from typing import Any

from oellm.config.comparison import changed_keys
from oellm.config.job import Job
from oellm.config.key import show
from oellm.config.overrides import as_flags
from oellm.config.schema import key_of
from oellm.data.loading.dataset import Dataset
from oellm.optim.schedule import LearningRates
from oellm.planning.length import STEP_TOKENS, STEPS, length_key
from oellm.planning.origin.origin import LOAD_PATH, MODEL_ONLY
from oellm.planning.schedule import learning_rates_of
from oellm.plugin_loading.plugin_file import Plugin
from oellm.run import checkpoint_folder as folder
from oellm.run.allocations import allocation_of_step, read_allocations
from oellm.run.checkpoint_folder import Saved
from oellm.run.folder import RunFolder

_COMPARED_STEPS = 1000


def check_new_length(job: Job, learning_rates: LearningRates, saved: Saved) -> None:
    """Refuse a length that stretches the schedule over steps that are trained, so that the learning rate jumps."""
    # It has today's peak, so that only the shapes of the two curves can differ.
    before = job.with_inherited({**saved.settings, "optimizer.lr": job["optimizer.lr"]})
    curve_keys = [f"lr_scheduler.{name}" for name in job.section("lr_scheduler")]
    is_edited = any(job[key] != before[key] for key in curve_keys if key != STEP_TOKENS)
    key = length_key(job)
    if is_edited or job[key] == before[key]:
        return
    old = learning_rates_of(before, saved.progress)
    step = _latest_changed_step(old, learning_rates)
    if step is None:
        return
    raise job.error(
        key,
        f"= {job[key]} would change learning rates that the run has used, such as that of step {step} from "
        f"{old.at_step(step):.3g} to {learning_rates.at_step(step):.3g}. {_way_to_extend(job, old, saved)}",
    )


def _latest_changed_step(old: LearningRates, new: LearningRates) -> int | None:
    """The curves are smooth inside their phases, so a sample of the trained steps shows any difference."""
    last = old.start_step
    first = last - math.floor(old.start_position / old.pace) + 1
    if old.pace != new.pace:  # Earlier steps then lie at other places of the two curves, and the places are compared.
        new = LearningRates(new.schedule, last, new.start_position, old.pace)
    stride = max(1, math.ceil(old.start_position / _COMPARED_STEPS))
    sample = range(last, first - 1, -stride)
    short_warm_up = range(first, min(first + 3, last))  # The sample may miss it.
    for step in (*sample, *short_warm_up):
        if not math.isclose(old.at_step(step), new.at_step(step), rel_tol=1e-9, abs_tol=1e-15):
            return step
    return None


def _way_to_extend(job: Job, old: LearningRates, saved: Saved) -> str:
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
    """Refuse a changed setting in a run that has no step left, where it could not take effect."""
    if saved.cursor.step > job[STEPS]:
        key = length_key(job)
        raise job.error(key, f"= {job[key]} lies behind {saved.path}. Raise it, or give a new job.dump_folder.")

    finished = f"the run is finished, and {saved.path} was trained with"
    remedy = f"Restore it, raise {length_key(job)}, or give a new job.dump_folder."
    for key in changed_keys(job, saved.settings):
        # Files may have moved, so their contents are compared. The keys that start a run are spent.
        if not key_of(key).names_files and not key.startswith("checkpoint."):
            raise job.error(key, f"is {show(job[key])}, but {finished} {show(saved.settings[key])}. {remedy}")
    if _has_other_data(job, dataset, saved):
        (key,) = [key for key in ("data.sources", "data.chunks_dir", "data.data_prefix") if job[key]]
        raise job.error(key, f"has changed, but {finished} other data or weights. {remedy}")
    if has_other_plugin(job, plugin, saved):
        raise job.error("job.plugin", f"has changed, but {finished} another text of it, or with none. {remedy}")


def _has_other_data(job: Job, dataset: Dataset, saved: Saved) -> bool:
    trained_on = {source["digest"] for source in saved.identity["sources"].values()}
    if any(source.corpus.digest not in trained_on for source in dataset.sources.values()):
        return True
    now = _mixing_weights(job["data.sources"])
    before = _mixing_weights(saved.settings["data.sources"])
    is_mixed = len(now) > 1 or len(before) > 1
    return is_mixed and now != before


def _mixing_weights(sources: list[dict[str, Any]]) -> dict[str, float | None]:
    return {source["name"]: source.get("weight") for source in sources}


def has_other_plugin(job: Job, plugin: Plugin | None, saved: Saved) -> bool:
    allocations = read_allocations(RunFolder(job["job.dump_folder"]))
    allocation = allocation_of_step(allocations, saved.cursor.step)
    if not allocation:
        return False
    recorded = (allocation["plugin"] or {}).get("sha256")
    if not plugin:
        return recorded is not None
    return not plugin.is_version(recorded)
