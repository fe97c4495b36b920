"""The part of a plan that needs neither the tokenizer nor the data: where the run starts, its batch and its rates."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from oellm.config.job import Job
from oellm.hub.cache import is_hub_name
from oellm.planning.degrees import Degrees, resolve_degrees
from oellm.planning.extending import check_new_length, length_key
from oellm.planning.length import STEPS, Rates, build_rates, settle_step_tokens, settle_steps
from oellm.planning.origin import checkpoints as starts
from oellm.planning.origin import imported as initial
from oellm.planning.origin.kept_settings import keep_plugin, keep_settings
from oellm.run.checkpoint_folder import Progress, Saved
from oellm.run.folder import RunFolder
from oellm.run.resuming import find_resume
from oellm.weights.stored import StoredModel

GLOBAL_BATCH, TOKENIZER = "training.global_batch_size", "model.tokenizer_path"


@dataclass(frozen=True)
class Origin:
    resumes: Saved | None  # The run's own checkpoint.
    parent: Saved | None  # Another run's checkpoint, while this run has none of its own.
    imported: StoredModel | None  # In place of a parent: weights that another program saved.
    start: Progress


@dataclass(frozen=True)
class Outline(Origin):
    run: RunFolder
    degrees: Degrees
    rates: Rates


def make_outline(job: Job, ranks: int | None, will_train: bool = True, known_damaged: Collection[Path] = ()) -> Outline:
    job.require_filled_in()
    run = RunFolder(job["job.dump_folder"])
    if obstacle := "it is empty" if not job["job.dump_folder"] else run.obstacle(will_train):
        weights_too = f", and name this one in {starts.LOAD_PATH} to start from its weights"
        remedy = f"Choose another folder{weights_too if job.is_titan_oellms and run.checkpoints.is_dir() else ''}."
        raise job.error("job.dump_folder", f"cannot hold the run: {obstacle}. {remedy}")
    origin = find_origin(job, run, ranks, known_damaged)
    resumes, start = origin.resumes, origin.start
    continued = resumes or (None if job[starts.MODEL_ONLY] else origin.parent)  # The checkpoint whose batches go on.

    degrees = resolve_degrees(job, ranks)
    _settle_batch(job, degrees.data, continued)
    settle_steps(job, start.cursor.step, start.tokens)
    if not resumes and start.cursor.step >= job[STEPS]:
        key = length_key(job)
        problem = f"leaves nothing to train: this run starts after step {start.cursor.step}. Raise it."
        raise job.error(key, f"= {job[key]} {problem}")
    settle_step_tokens(job, start, continued)
    if origin.parent and not continued:
        _drop_schedule_that_is_too_long(job, start)
    rates = build_rates(job, start)
    if resumes and start.cursor.step < job[STEPS]:
        check_new_length(job, rates, resumes)
    return Outline(**vars(origin), run=run, degrees=degrees, rates=rates)


def find_origin(job: Job, run: RunFolder, ranks: int | None, known_damaged: Collection[Path] = ()) -> Origin:
    """Also gives the job the settings that it keeps from there."""
    initial.settle_hub_name(job, run)
    job.make_paths_absolute()
    resumes = find_resume(run, known_damaged)
    imported = None if resumes else initial.find_import(job)
    parent = None if resumes or imported else starts.find_parent(job, run)
    if resumes:
        starts.check_same_start(job, run, resumes)
        start = resumes.progress
    else:
        start = initial.imported_progress(job, imported) if imported else starts.initial_progress(job, parent)
        _note_fresh_start(job, run)
    if saved := resumes or parent:
        keep_settings(job, saved, is_branch=not resumes, ranks=ranks)
        _keep_files(job, saved, run if resumes else RunFolder(saved.path.parent.parent))
    return Origin(resumes, parent, imported, initial.adopt_model(job, start, imported, resumes or parent))


def _note_fresh_start(job: Job, run: RunFolder) -> None:
    if line := next(run.read_latest_metrics(), None):
        problem = f"holds a run that reached step {line['step']} without saving, so it is trained again from its start."
        job.warn("job.dump_folder", problem)


def _keep_files(job: Job, saved: Saved, run: RunFolder) -> None:
    """The run of the checkpoint has copies of its tokenizer and its plug-in, which outlast the originals."""
    keep_plugin(job, saved, run if run.provenance.exists() else None)
    name = job[TOKENIZER]
    is_gone = name == saved.settings[TOKENIZER] and not Path(name).exists() and not is_hub_name(name)
    if is_gone and run.tokenizer.is_dir():
        job[TOKENIZER] = str(run.tokenizer)


def _settle_batch(job: Job, readers: int, continued: Saved | None) -> None:
    local = job["training.local_batch_size"]
    one_pass = local * readers
    if job[GLOBAL_BATCH] == 0:
        raise job.error(GLOBAL_BATCH, "must be -1 or at least 1, not 0.")
    if job[GLOBAL_BATCH] == -1:  # A run keeps its batches when it moves to another number of ranks.
        job[GLOBAL_BATCH] = continued.settings[GLOBAL_BATCH] if continued else one_pass
    if not job[GLOBAL_BATCH] % one_pass:
        return
    problem = f"does not divide into training.local_batch_size = {local} on {readers} data-parallel rank(s)"
    if GLOBAL_BATCH in job.kept and not continued:
        job.warn(GLOBAL_BATCH, f"= {job[GLOBAL_BATCH]} {problem}, so this new run takes {one_pass}.")
        job[GLOBAL_BATCH] = one_pass
        return
    origin = ", as in the run so far," if continued and job[GLOBAL_BATCH] == continued.settings[GLOBAL_BATCH] else ""
    raise job.error(
        GLOBAL_BATCH,
        f"= {job[GLOBAL_BATCH]}{origin} {problem}. Make it a multiple of {one_pass}, or change the local batch size "
        "or the number of ranks.",
    )


def _drop_schedule_that_is_too_long(job: Job, start: Progress) -> None:
    """Weights alone go through their parent's schedule from its start, for which a short run has no room."""
    lengths = ("lr_scheduler.warm_steps", "lr_scheduler.cooldown_steps")
    if sum(job[key] for key in lengths) <= (job["lr_scheduler.lr_steps"] or job[STEPS] - start.schedule_start):
        return
    kept = [key for key in job.kept if key.startswith("lr_scheduler.")]
    if any(job[key] for key in lengths if key in kept):
        job.warn(length_key(job), f"is too short for the schedule of {job.kept_from}, so that is not kept.")
        for key in kept:
            job[key] = job.keys[key].default
            job.kept.remove(key)
