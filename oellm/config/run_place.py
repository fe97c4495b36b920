"""The run folder of a job that names none, and of a job file that lies in a run folder."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from oellm.config.comparison import changed_keys
from oellm.config.job import Job
from oellm.config.schema import KEYS
from oellm.files import read_record

FOLDER = "job.dump_folder"
OUTPUTS = "./outputs"


def with_run_folder(job: Job) -> Job:
    """The job with the run folder that its file means."""
    run = _run_around(job.path)
    if run:
        job = replace(job, source=replace(job.source, lies_in_a_run=True))
        return _following_a_move(job, run)
    if not job.wrote(FOLDER) and job[FOLDER] == KEYS[FOLDER].default:
        return _with_folder_by_name(job)
    return job


def recorded_allocations(run: Path) -> list[dict[str, Any]]:
    """What the run folder records of each launch."""
    provenance = run / "provenance.json"
    if not provenance.is_file():
        return []
    return read_record(provenance)["allocations"]


def _run_around(job_file: Path) -> Path | None:
    """The run whose config.toml the job file is, or whose submitted job in slurm/<time>/."""
    file = job_file.resolve()
    folder = file.parent
    if file.name == "config.toml" and (folder / "provenance.json").is_file():
        return folder
    if folder.parent.name == "slurm" and (folder / "submission.json").is_file():
        return folder.parents[1]
    return None


def _following_a_move(job: Job, run: Path) -> Job:
    """Point the job's paths at the run folder that its file lies in, if that folder has been moved or copied."""
    was = Path(job[FOLDER])
    if job.is_flag(FOLDER) or was.resolve() == run:
        return job
    if job.path.name == "config.toml":
        recorded = [allocation["settings"][FOLDER] for allocation in recorded_allocations(run)]
        if job[FOLDER] not in recorded:  # The user has edited it.
            return job
    return job.with_values({name: _moved(job[name], was, run) for name in job.keys if not job.is_flag(name)})


def _moved(value: Any, was: Path, now: Path) -> Any:
    """A setting's paths, as far as they lay in a folder that has moved."""
    if isinstance(value, list):
        return [_moved(item, was, now) for item in value]
    if isinstance(value, dict):
        return {name: _moved(item, was, now) for name, item in value.items()}
    if isinstance(value, str) and was.is_absolute() and Path(value).is_relative_to(was):
        return str(now / Path(value).relative_to(was))
    return value


def _with_folder_by_name(job: Job) -> Job:
    """Two job files must not resume each other's run. But a run that lies in outputs/ itself may be this job's."""
    own = f"{OUTPUTS}/{job.path.stem}"
    _refuse_namesake(job, own)
    in_own_folder = job.with_values({FOLDER: own})
    allocations = recorded_allocations(Path(OUTPUTS))
    if not allocations or os.path.exists(own):
        return in_own_folder

    differing = _differing_keys(job, allocations[-1]["settings"])
    if not differing:
        return job
    note = job.about(
        FOLDER,
        f"is unset, and the run in {OUTPUTS} has another {differing[0]}, so this job starts a run of its own in {own}. "
        f"To resume the other run, give --{FOLDER}={OUTPUTS}.",
    )
    return replace(in_own_folder, notes=(*job.notes, note))


def _refuse_namesake(job: Job, folder: str) -> None:
    allocations = recorded_allocations(Path(folder))
    if not allocations:
        return
    other = Path(allocations[-1].get("job_file") or job.path)
    if other.is_file() and not other.samefile(job.path):
        problem = f"is unset, and {folder} holds the run of {other}. Name a new folder, or that one to resume its run."
        raise job.error(FOLDER, problem)


def _differing_keys(job: Job, settings: dict[str, Any]) -> list[str]:
    """The keys that show the run with `settings` to be another job's. The folder around it may have moved."""
    after_a_move = _moved(settings, Path(settings[FOLDER]).parent, Path.cwd())
    changed_anyway = changed_keys(job, after_a_move)
    changed = [name for name in changed_keys(job, settings) if name in changed_anyway]
    return [name for name in changed if job.wrote(name) or _was_chosen(name, settings)]


def _was_chosen(name: str, settings: dict[str, Any]) -> bool:
    """Whether that run's job wrote the key, as far as its value tells."""
    if name not in KEYS:
        return True
    # A value that oellm may have chosen tells nothing: an older default, or the default warm-up, whose length varies.
    has_one_default = KEYS[name].first_default is None and name != "lr_scheduler.warm_steps"
    return has_one_default and settings[name] != KEYS[name].default
