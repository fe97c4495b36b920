"""All that is checked of a training job before it queues."""

from __future__ import annotations

import copy
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from oellm.cluster.allocation.fit import check_gpus
from oellm.cluster.allocation.resources import Resources
from oellm.cluster.allocation.sizing import Sizing, describe, seconds_of_work, shortfall, size_jobs
from oellm.cluster.container.launch_setup import Setup
from oellm.cluster.sites.profile import is_on_site
from oellm.cluster.sites.storage import require_reachable, require_shared, storage_warnings
from oellm.cluster.submitting.fetching import fetch_for_job
from oellm.cluster.submitting.submission import DEFAULT_TRIES
from oellm.config.job import Job
from oellm.errors import UserError
from oellm.hub.cache import HUB_NAME
from oellm.planning import estimate
from oellm.planning.choices import for_device
from oellm.planning.dashboards import keep_wandb_offline
from oellm.planning.epochs import check_epochs
from oellm.planning.plan import Plan, check_settings, make_plan
from oellm.run.folder import RunFolder

_PARENT = "checkpoint.initial_load_path"


@dataclass(frozen=True)
class Survival:
    """None leaves the choice to the profile."""

    continue_by: str | None = None
    chain: int | None = None
    max_tries: int = DEFAULT_TRIES


@dataclass(frozen=True)
class CheckedJob:
    """Its warnings are the job's."""

    job: Job
    setup: Setup
    resources: Resources  # Of the first job.
    processes: int  # On each node.
    sizing: Sizing
    max_tries: int
    paths: list[Path]  # What the container must see.
    gpu_hours: float | None  # Of the steps that are left.
    is_finished: bool

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.job["job.dump_folder"])

    @property
    def summary(self) -> str:
        return describe(self.sizing, self.resources)


def check_job(
    job: Job, setup: Setup, resources: Resources, survival: Survival, processes: int | None, dry_run: bool
) -> CheckedJob:
    """Writes nothing but the data's index and, unless it is a dry run, what it takes from the hub into the cache."""
    run = RunFolder(job["job.dump_folder"])
    processes = _processes(job, setup, resources, processes)
    ranks = resources.nodes * processes
    plan = plan_as_far_as_seen(job, ranks, is_on_site(setup.profile)) if dry_run else _plan(job, ranks, setup)
    if plan:
        job.warnings += [warning for warning in plan.warnings if warning not in job.warnings]
        job = replace(plan.job, warnings=job.warnings)
        if plan.run.path != run.path:  # A dry run has planned it in a temporary folder.
            job = job.with_values({"job.dump_folder": str(run.path)})
        plan = replace(plan, job=job)
    if not setup.profile.job_network:
        job = keep_wandb_offline(job, setup.profile.name, job.warnings)
    paths = job.paths()
    work = seconds_of_work(plan, resources) if plan else None
    sizing = size_jobs(work, resources, _continuation(job, resources, survival), survival.chain)
    if sizing.time_limits:
        resources = resources.lasting(sizing.time_limits[0])
    if warning := shortfall(sizing, work):
        job.warnings.append(warning)
    gpu_hours = _estimate(plan, resources) if plan else None
    require_reachable(setup.profile, [*paths, setup.image.path, Path.cwd()])
    require_shared(setup.profile, run.path, dry_run)
    if plan:
        check_epochs(plan, is_for_cluster=True, on_gpus=resources.gpus_per_node > 0 and job["training.device"] != "cpu")
    job.warnings += storage_warnings(setup.profile, run.path, [path for path in paths if path != run.path])
    paths += [plan.tokenizer.file] if plan else []
    is_finished = plan is not None and plan.is_finished
    return CheckedJob(job, setup, resources, processes, sizing, survival.max_tries, paths, gpu_hours, is_finished)


def _draft_of(job: Job) -> Job:
    """Its values are its own, and its warnings the job's."""
    draft = copy.copy(job)
    draft.values = copy.deepcopy(job.values)
    return draft


def _estimate(plan: Plan, resources: Resources) -> float | None:
    """The GPU hours of the whole run. Also warns of a job that will not fit."""
    partition = resources.partition
    if not partition.gpu or plan.job["training.device"] == "cpu":
        return None
    on_gpus = replace(plan, job=for_device(plan.job, on_gpus=True))  # The frozen job leaves the device to the node.
    plan.job.warnings += check_gpus(on_gpus, partition)
    return estimate.estimate_gpu_hours(on_gpus, partition.gpu_tflops) if partition.gpu_tflops else None


def _processes(job: Job, setup: Setup, resources: Resources, asked: int | None) -> int:
    gpus, device = resources.gpus_per_node, job["training.device"]
    if device == "cuda" and not gpus:
        raise job.error("training.device", 'is "cuda", and the job asks for no GPUs. Give --gpus-per-node.')
    if gpus and device != "cpu":
        if setup.has_cuda is False:
            raise UserError(
                f"The job asks for GPUs, and {setup.image.path} has torch for CPUs only. "
                "Build it with `oellm build --stack cuda13`, or pass --training.device=cpu."
            )
        if asked and asked > gpus:
            raise UserError(f"--nproc is {asked}, and the job has {gpus} GPU(s) on a node.")
    elif gpus:
        job.warn("training.device", 'is "cpu", so the GPUs of this job stay idle.')
    elif device == "auto" and setup.has_cuda:
        job.warn("training.device", 'is "auto", and the job asks for no GPUs. Give --gpus-per-node to use some.')
    return asked or gpus or 1


def _continuation(job: Job, resources: Resources, survival: Survival) -> str:
    continue_by = survival.continue_by or ("chain" if survival.chain else resources.profile.continue_by)
    if survival.chain and continue_by != "chain":
        raise UserError(f"--chain contradicts --continue-by={continue_by}. Keep one of them.")
    if not job["checkpoint.enable"] and continue_by != "none":
        job.warn("checkpoint.enable", "is false, so the job is not continued: it would start again from nothing.")
        continue_by = "none"
    most = resources.max_jobs
    if survival.chain and most and survival.chain > most:
        raise UserError(f"--chain is {survival.chain}, and {resources.profile.name} lets you queue {most} jobs here.")
    return continue_by


def _plan(job: Job, ranks: int, setup: Setup) -> Plan:
    fetch_for_job(job, setup.profile)
    return make_plan(job, ranks)


def plan_as_far_as_seen(job: Job, ranks: int | None, sees_all: bool = False) -> Plan | None:
    """For a dry run. What this machine lacks may exist on the cluster, and then all else is still checked."""
    job.require_filled_in()
    run, planned, absent = RunFolder(job["job.dump_folder"]), job, _absent_inputs(job, sees_all)
    with tempfile.TemporaryDirectory() as stand_in:
        if not sees_all and not os.path.lexists(run.path) and (obstacle := run.obstacle()):
            job.warnings.append(f"{run.path} cannot be created from this machine: {obstacle}.")
            planned = _draft_of(job)
            planned["job.dump_folder"] = stand_in
        unplanned = copy.deepcopy(planned)
        try:
            return make_plan(planned, ranks)
        except UserError as error:
            missed = [name for name in absent if name in str(error)]
            if not missed:
                raise
        _check_settings_alone(unplanned, ranks, absent)
    job.warnings += [warning for warning in unplanned.warnings if warning not in job.warnings]
    job.warnings.append(f"{missed[0]} is not on this machine, so the tokenizer and the data are unchecked.")
    return None


def _check_settings_alone(job: Job, ranks: int | None, absent: list[str]) -> None:
    """A parent or a plug-in that is absent would give settings, so without it few mistakes are certain."""
    lacking = [key for key in (_PARENT, "job.plugin") if job[key] and any(_is_named(job[key], n) for n in absent)]
    for key in lacking:
        job[key] = job.keys[key].default
    if "job.plugin" in lacking:
        job.values = {name: value for name, value in job.values.items() if not name.startswith("plugin.")}
    warnings = list(job.warnings)
    try:
        job.warnings += check_settings(job, ranks)
    except UserError as error:
        is_certain = not lacking or (
            lacking == [_PARENT] and "model.flavor" in str(error) and job.wrote("model.flavor")
        )
        if is_certain:
            raise
    if lacking:
        job.warnings = warnings


def _is_named(value: str, path: str) -> bool:
    return os.path.abspath(os.path.expanduser(value)) == os.path.abspath(path)


def _absent_inputs(job: Job, sees_all: bool) -> list[str]:
    """A name on the hub may be downloaded later, even on the cluster itself."""
    names = [job["model.tokenizer_path"], job[_PARENT]]
    names = [name for name in names if name and (not sees_all or HUB_NAME.fullmatch(name))]
    if not sees_all:
        names += [str(path) for path in job.paths() if path != RunFolder(job["job.dump_folder"]).path]
    paths = (os.path.normpath(os.path.expanduser(name)) for name in names)
    return [path for path in paths if not os.path.lexists(path)]
