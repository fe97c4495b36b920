"""The run folder of a job that names none, and of a job file that lies in a run folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from oellm.config.comparison import changed_keys
from oellm.config.job import Job
from oellm.config.schema import KEYS
from oellm.files import read_record

FOLDER = "job.dump_folder"
OUTPUTS = "./outputs"


def settle_run_folder(job: Job) -> None:
    if run := _run_around(job):
        job.lies_in_a_run = True
        _follow_move(job, run)
    elif not job.wrote(FOLDER) and job[FOLDER] == KEYS[FOLDER].default:
        job[FOLDER] = _folder_by_name(job)


def _allocations(run: Path) -> list[dict[str, Any]]:
    provenance = run / "provenance.json"
    return read_record(provenance)["allocations"] if provenance.is_file() else []


def _run_around(job: Job) -> Path | None:
    """The run whose config.toml the job file is, or whose frozen job in slurm/<time>/."""
    folder = job.path.resolve().parent
    if job.path.resolve().name == "config.toml" and (folder / "provenance.json").is_file():
        return folder
    if folder.parent.name == "slurm" and (folder / "submission.json").is_file():
        return folder.parents[1]
    return None


def _follow_move(job: Job, run: Path) -> None:
    """The file names the place where the run was. Moved or copied, it means the run that it lies in."""
    was = Path(job[FOLDER])
    is_edited = job.path.name == "config.toml" and all(
        allocation["settings"][FOLDER] != job[FOLDER] for allocation in _allocations(run)
    )
    if job.is_flag(FOLDER) or is_edited or was.resolve() == run:
        return
    for name in job.keys:
        if not job.is_flag(name):
            job[name] = _moved(job[name], was, run)


def _moved(value: Any, was: Path, now: Path) -> Any:
    """A setting's paths, as far as they lay in a folder that has moved."""
    if isinstance(value, list):
        return [_moved(item, was, now) for item in value]
    if isinstance(value, dict):
        return {name: _moved(item, was, now) for name, item in value.items()}
    if isinstance(value, str) and was.is_absolute() and Path(value).is_relative_to(was):
        return str(now / Path(value).relative_to(was))
    return value


def _folder_by_name(job: Job) -> str:
    """Two job files must not resume each other's run."""
    own = f"{OUTPUTS}/{job.path.stem}"
    if allocations := _allocations(Path(own)):
        _refuse_namesake(job, own, allocations[-1])
        return own
    allocations = _allocations(Path(OUTPUTS))
    if not allocations or os.path.exists(own):
        return own
    settings = allocations[-1]["settings"]
    after_a_move = _moved(settings, Path(settings[FOLDER]).parent, Path.cwd())  # Of the folder that holds outputs/.
    changed = [name for name in changed_keys(job, settings) if name in set(changed_keys(job, after_a_move))]
    changed = [name for name in changed if job.wrote(name) or _was_chosen(name, settings)]
    if not changed:
        return OUTPUTS
    job.warn(
        FOLDER,
        f"is unset, and the run in {OUTPUTS} has another {changed[0]}, so this job starts a run of its own in {own}. "
        f"To go on with the other run, give --{FOLDER}={OUTPUTS}.",
    )
    return own


def _was_chosen(name: str, settings: dict[str, Any]) -> bool:
    """Whether that run's job wrote the key, as far as its value tells."""
    if name not in KEYS:
        return True
    has_one_default = KEYS[name].first_default is None and name != "lr_scheduler.warm_steps"
    return has_one_default and settings[name] != KEYS[name].default


def _refuse_namesake(job: Job, folder: str, allocation: dict[str, Any]) -> None:
    other = Path(allocation.get("job_file") or job.path)
    if other.is_file() and not other.samefile(job.path):
        raise job.error(
            FOLDER,
            f"is unset, and {folder} holds the run of {other}. Name a new folder, or that one to go on with its run.",
        )
