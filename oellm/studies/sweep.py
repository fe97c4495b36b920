"""A job's runs over a grid. Their folders are all of a sweep's state, so the same command finds them again."""

from __future__ import annotations

import copy
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from oellm import console
from oellm.cluster.allocation.resources import Resources
from oellm.cluster.container.launch_setup import Setup
from oellm.cluster.container.run_here import run_in_foreground
from oellm.cluster.monitoring.status import describe
from oellm.cluster.monitoring.targets import Target
from oellm.cluster.slurm import commands as slurm
from oellm.cluster.submitting.launched_job import load_launched_job
from oellm.cluster.submitting.preflight import CheckedJob, Survival, check_job, plan_as_far_as_seen
from oellm.cluster.submitting.submit import queue_training
from oellm.config.cluster_paths import ClusterPaths
from oellm.config.job import Job
from oellm.errors import RunError, UserError
from oellm.plugin_loading.plugin_file import read_plugin
from oellm.run.allocations import read_allocations
from oellm.run.folder import RunFolder
from oellm.studies import grid as grids
from oellm.studies.sweep_settings import require_like_runs

FOLDER = "sweep"  # In the job's own run folder, which may hold a run as well.
_LEFT_ALONE = ("finished", "running", "waiting")


@dataclass
class Member:
    """One run of a sweep."""

    job: Job
    settings: dict[str, Any]  # Its point of the grid.
    state: str = "new"
    jobs: list[str] = field(default_factory=list)
    checked: CheckedJob | None = None  # Only for one that is to be queued.

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.job["job.dump_folder"])

    @property
    def is_due(self) -> bool:
        return self.state not in _LEFT_ALONE


def expand(arguments: Sequence[str], axes: Sequence[str], paths: ClusterPaths, dataset: str | None) -> list[Member]:
    grid, members = grids.read_grid(axes), dict[str, Member]()
    for word in arguments:
        if word.startswith("--") and (key := word[2:].partition("=")[0].replace("-", "_")) in grid:
            raise UserError(f"{key} is in --grid, and has a flag of its own. Keep one of them.")
    for point in grids.points(grid):
        flags = [f"--{key}={value}" for key, value in point.items()]
        job = load_launched_job([*arguments, *flags], paths, dataset, quiet=bool(members))
        settings = {key: job.values.get(key, text) for key, text in point.items()}  # An older name has no value.
        if (name := grids.name_of(settings)) in members:
            raise UserError(f"--grid gives {name} twice. Remove the repeated value.")
        job["job.dump_folder"] = str(RunFolder(job["job.dump_folder"]).path / FOLDER / name)
        members[name] = Member(job, settings)
    return list(members.values())


def find_states(members: list[Member], needs_slurm: bool) -> None:
    targets = [Target.of_run(member.run) for member in members]
    queue: list[slurm.QueuedJob] | None
    try:
        queue = slurm.own_jobs() if any(target.jobs for target in targets) else []
    except slurm.SlurmUnavailableError as error:
        if needs_slurm:
            raise
        console.warn(f"{error} The states are those that the run folders give.")
        queue = None
    for member, target in zip(members, targets):
        if target.submissions or member.run.status.exists():
            facts = describe(target, queue)
            member.state, member.jobs = facts["state"], [job["id"] for job in facts["jobs"]]
        if member.state == "finished":
            member.state = _state_of_finished(member)
    require_like_runs([member.job for member in members], varied=list(members[0].settings))


def _state_of_finished(member: Member) -> str:
    """A finished run needs neither checkpoints nor its data to count as such."""
    job, allocations = member.job, read_allocations(member.run)
    trained = allocations[-1]["settings"] if allocations else {}
    key = "training.tokens" if job["training.tokens"] and not job.is_flag("training.steps") else "training.steps"
    if not job.wrote(key) and job["checkpoint.initial_load_path"]:  # It has its parent's length.
        return "finished"
    if job[key] < (trained.get(key) or 0):
        remedy = "Restore it, or give another job.dump_folder."
        raise job.error(key, f"is {job[key]}, but {member.run.path} was trained for {trained[key]}. {remedy}")
    return "too short" if job[key] > (trained.get(key) or 0) else "finished"


def check_members(
    members: list[Member], setup: Setup, resources: Resources, survival: Survival, processes: int | None, dry_run: bool
) -> None:
    """Every run is checked before the first is queued."""
    due = sum(member.is_due for member in members)
    if resources.max_jobs and resources.room and due:  # The chains share what is left of the site's limit.
        resources = replace(resources, queued_jobs=resources.max_jobs - resources.room // due)
    for member in filter(lambda member: member.is_due, members):
        try:
            checked = check_job(member.job, setup, resources, survival, processes, dry_run)
        except UserError as error:
            raise UserError(f"Nothing was queued, because of {member.run.path.name}: {error}") from None
        if checked.is_finished:
            member.state = "finished"
        else:
            member.checked = checked


def check_local_members(members: list[Member], processes: int | None) -> None:
    """The jobs stay as they are, since only the image knows how many ranks they get."""
    for member in filter(lambda member: member.is_due, members):
        try:
            plan_as_far_as_seen(copy.deepcopy(member.job), processes)
        except UserError as error:
            raise UserError(f"Nothing was trained, because of {member.run.path.name}: {error}") from None


def train_here(job: Job, processes: int | None) -> int:
    """The exit code of `train` in this Python."""
    if job["job.plugin"]:
        job["job.plugin"] = os.path.expanduser(job["job.plugin"])
        read_plugin(job)  # Asks for consent where that is due: the copy below passes for the user's own file.
    with tempfile.TemporaryDirectory(prefix="oellm-") as scratch:
        frozen = Path(scratch, job.path.name)
        frozen.write_text(job.to_toml(), encoding="utf-8")
        ranks = [f"--nproc={processes}"] if processes else []
        return run_in_foreground([sys.executable, "-m", "oellm", "train", str(frozen), *ranks])


def warnings_of(members: list[Member]) -> list[str]:
    """What the runs have in common stands once."""
    folder = str(folder_of(members))
    return list(dict.fromkeys(text.replace(str(m.run.path), folder) for m in members for text in m.job.warnings))


def folder_of(members: list[Member]) -> Path:
    return members[0].run.path.parent


def queue_members(members: list[Member]) -> None:
    due = [(member, member.checked) for member in members if member.checked]
    for number, (member, checked) in enumerate(due):
        try:
            member.jobs = queue_training(checked, dry_run=False)["jobs"]
        except (UserError, RunError) as error:
            done = f"{number} of {len(due)} run(s) are queued, and the same command submits the rest."
            raise type(error)(f"{error}\n{done}") from None
