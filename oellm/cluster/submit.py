"""Check a training job, freeze it, and queue it with the jobs that continue it."""

from __future__ import annotations

import copy
import os
import re
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oellm import console
from oellm.cluster import slurm
from oellm.cluster.durations import in_words
from oellm.cluster.launch_setup import Setup
from oellm.cluster.queueing import draft, enqueue, log_pattern
from oellm.cluster.resources import DEFAULT_CHAIN, Resources
from oellm.cluster.script import training_script
from oellm.cluster.status import is_training_here
from oellm.cluster.storage import require_reachable, storage_warnings
from oellm.cluster.submission import DEFAULT_TRIES, Submission, submissions_of
from oellm.config.job import Job
from oellm.errors import UserError
from oellm.files import write_text
from oellm.training import estimate
from oellm.training.device import settle_device
from oellm.training.plan import Plan, make_plan
from oellm.training.run_folder import RunFolder, now


@dataclass(frozen=True)
class Survival:
    """None leaves the choice to the profile."""

    continue_by: str | None = None
    chain: int | None = None
    max_tries: int = DEFAULT_TRIES


def submit_training(
    job: Job, setup: Setup, resources: Resources, survival: Survival, processes: int | None, dry_run: bool
) -> dict[str, Any]:
    """What was queued. A dry run writes nothing but the data's index, and has the `script` too."""
    processes = _processes(job, setup, resources, processes)
    plan = (_plan_unseen if dry_run else make_plan)(job, resources.nodes * processes)
    run = RunFolder(job["job.dump_folder"])
    continue_by, length = _continuation(job, resources, survival)
    expected = _estimate(plan, resources) if plan else None
    inputs = [path for path in job.paths() if path != run.path]
    require_reachable(setup.profile, [*job.paths(), setup.image.path, Path.cwd()])
    for warning in (*job.warnings, *storage_warnings(setup.profile, run.path, inputs)):
        console.warn(warning)
    if plan and _is_finished(plan):
        console.note(f"{run.path} is finished. Nothing was queued: raise training.steps to go on.")
        return {"run": str(run.path), "jobs": []}

    submission = Submission.named_now(run.path)
    options = {
        "--job-name": run.path.name,
        "--output": log_pattern(submission, "%j.log"),
        **resources.options,
        **resources.continuation_options(continue_by),
    }
    hold = options.pop("--hold", "") is None  # In the script it would hold every job of a chain.
    record = {
        **describe(setup, resources, "train"),
        "job_file": str(job.path.resolve()),
        "processes": processes,
        "continue_by": continue_by,
        "max_tries": survival.max_tries,
    }
    console.note(summary(resources, length if continue_by != "requeue" else None))
    if expected:
        console.note(f"The steps that are left need about {expected:,.1f} GPU hours, by the estimate of `check`.")

    def script(scratch: Path | None) -> str:
        needed = [*job.paths(), *([plan.tokenizer.file] if plan else [])]
        comments = [f"Trains {job.path} in {run.path}. Written by `oellm submit`."]
        arguments = [submission.job_file, f"--nproc={processes}"]
        container = setup.container(needed, scratch)
        return training_script(comments, options, container, resources.gpus_per_node, length > 1, arguments)

    result = {**record, "run": str(run.path), "submission": str(submission.path)}
    if dry_run:
        return {**result, "jobs": [], "script": script(None)}
    require_idle(run)
    with draft(submission):
        freeze(job, submission)
        return {**result, "jobs": enqueue(submission, script(submission.path), options, record, length, hold)}


def describe(setup: Setup, resources: Resources, command: str) -> dict[str, Any]:
    return {
        "command": command,
        "created": now(),
        "cluster": setup.profile.name,
        "image": str(setup.image.path),
        "dev": setup.dev,
        "nodes": resources.nodes,
        "gpus_per_node": resources.gpus_per_node,
        "seconds": resources.seconds,
        "gpu_hours": resources.gpu_hours,
    }


def summary(resources: Resources, jobs: int | None) -> str:
    """`jobs` is None where the one job is requeued as often as it takes."""
    place = ", ".join(filter(None, (resources.profile.name, resources.partition.name)))
    gpus = f" x {resources.gpus_per_node} {resources.partition.gpu or 'GPU(s)'}" if resources.gpus_per_node else ""
    time = in_words(resources.seconds) if resources.seconds else "the partition's default time"
    line = f"{place}: {resources.nodes} node(s){gpus} for {time}"
    hours = resources.gpu_hours
    if hours is not None:
        line += f" = {hours:,.4g} GPU hours" if hours < 1000 else f" = {hours:,.0f} GPU hours"
    if jobs is None:
        return f"{line} an allocation, requeued until the run ends."
    if jobs > 1:
        return f"{line} a job, in up to {jobs} jobs" + (f" ({hours * jobs:,.0f} GPU hours at most)." if hours else ".")
    return f"{line}."


def freeze(job: Job, submission: Submission) -> None:
    """A plug-in is code that the job names, so it is frozen too."""
    if plugin := job["job.plugin"]:
        job["job.plugin"] = str(shutil.copy(plugin, submission.path))
    write_text(submission.job_file, job.to_toml())


def require_idle(run: RunFolder) -> None:
    ids = [job for submission in submissions_of(run.path) for job in submission.read()["jobs"]]
    if alive := [job for job in slurm.own_jobs(ids) if job.state != "COMPLETING"] if ids else []:
        raise UserError(f"Job {alive[0].id} is queued for {run.path} already. See `oellm status`, or `oellm stop` it.")
    if is_training_here(run):
        raise UserError(f"Another job is training in {run.path}. Stop it, or give another job.dump_folder.")


def _estimate(plan: Plan, resources: Resources) -> float | None:
    """The GPU hours of the whole run. Also warns of a job that will not fit."""
    partition = resources.partition
    if not partition.gpu or plan.job["training.device"] == "cpu":
        return None
    on_gpus = replace(plan, job=copy.deepcopy(plan.job))  # The frozen job leaves the device to the node.
    settle_device(on_gpus.job, on_gpus=True)
    estimate.check_gpus(on_gpus, partition)
    plan.job.warnings = on_gpus.job.warnings
    return estimate.estimate_gpu_hours(on_gpus, partition.gpu_tflops) if partition.gpu_tflops else None


def _is_finished(plan: Plan) -> bool:
    return plan.start.cursor.step >= plan.job["training.steps"]


def _processes(job: Job, setup: Setup, resources: Resources, asked: int | None) -> int:
    gpus, device = resources.gpus_per_node, job["training.device"]
    if device == "cuda" and not gpus:
        raise job.error("training.device", 'is "cuda", and the job asks for no GPUs. Give --gpus-per-node.')
    if gpus and device != "cpu":
        if setup.has_cuda is False:
            raise UserError(
                f"The job asks for GPUs, and {setup.image.path} has torch for CPUs only. "
                "Build it with STACK=cuda13, or pass --training.device=cpu."
            )
        if asked and asked > gpus:
            raise UserError(f"--nproc is {asked}, and the job has {gpus} GPU(s) on a node.")
    elif gpus:
        job.warn("training.device", 'is "cpu", so the GPUs of this job stay idle.')
    elif device == "auto" and setup.has_cuda:
        job.warn("training.device", 'is "auto", and the job asks for no GPUs. Give --gpus-per-node to use some.')
    return asked or gpus or 1


def _continuation(job: Job, resources: Resources, survival: Survival) -> tuple[str, int]:
    """The way to continue, and how many jobs to queue."""
    continue_by = survival.continue_by or ("chain" if survival.chain else resources.profile.continue_by)
    if survival.chain and continue_by != "chain":
        raise UserError(f"--chain contradicts --continue-by={continue_by}. Keep one of them.")
    if not job["checkpoint.enable"] and continue_by != "none":
        job.warn("checkpoint.enable", "is false, so the job is not continued: it would start again from nothing.")
        continue_by = "none"
    most = resources.max_jobs
    if survival.chain and most and survival.chain > most:
        raise UserError(f"--chain is {survival.chain}, and {resources.profile.name} lets you queue {most} jobs here.")
    return continue_by, (survival.chain or min(DEFAULT_CHAIN, most or DEFAULT_CHAIN)) if continue_by == "chain" else 1


def _plan_unseen(job: Job, ranks: int) -> Plan | None:
    """Like `make_plan`, but what this machine lacks may exist on the cluster, and draws only a warning."""
    run = RunFolder(job["job.dump_folder"])
    with tempfile.TemporaryDirectory() as stand_in:
        if not os.path.lexists(run.path) and (obstacle := run.obstacle()):
            console.warn(f"{run.path} cannot be created from this machine: {obstacle}.")
            job = copy.deepcopy(job)
            job["job.dump_folder"] = stand_in
        try:
            return make_plan(job, ranks)
        except UserError as error:
            if not re.search(r"is not a folder|is neither a folder|does not exist", str(error)):
                raise
            console.warn(f"{error} The tokenizer and the data are therefore unchecked.")
    return None
