"""The batch script's bookkeeper. Each subcommand reads `scontrol show job`, and prints shell assignments."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from oellm import console
from oellm.cli.options import COUNT
from oellm.cluster import continuation
from oellm.cluster.continuation import Decision, ThisJob
from oellm.cluster.launched_job import load_launched_job
from oellm.cluster.profile import LOCAL
from oellm.cluster.script import quote, words
from oellm.cluster.submission import DEFAULT_TRIES, Submission, submissions_of
from oellm.cluster.submit import freeze
from oellm.config.cluster_paths import read_cluster_paths
from oellm.errors import UserError
from oellm.training.run_folder import RunFolder, now
from oellm.versions import image_record


@click.group("allocation")
def command() -> None:
    """For the batch scripts: whether this allocation trains, and whether another follows."""


@command.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--image", required=True)
@click.option("--history", default="")
@click.option("--may-requeue", is_flag=True)
@click.option("--nproc", type=COUNT)
def begin(arguments: tuple[str, ...], image: str, history: str, may_requeue: bool, nproc: int | None) -> None:
    job = ThisJob.from_environment(sys.stdin.read())
    submission = Submission(Path(arguments[0] if arguments else ".").absolute().parent)
    if not submission.exists() or job.id not in (submission.read()["jobs"] or [job.id]):
        submission = _adopt(arguments, job, image, may_requeue)
    decision, record = continuation.begin(submission, job, history), submission.read()
    for name, value in record.get("variables", {}).items():
        click.echo(f"export {name}={quote(value)}")
    train = [submission.job_file, *([f"--nproc={nproc}"] if nproc else [])]
    click.echo(f"image={quote(record['image'])} allocation={job.allocation} arguments=({words(train)})")
    _answer(submission, decision)


@command.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--exit-code", type=int, required=True)
def end(folder: Path, exit_code: int) -> None:
    submission = Submission(folder)
    _answer(submission, continuation.end(submission, ThisJob.from_environment(sys.stdin.read()), exit_code))


def _answer(submission: Submission, decision: Decision) -> None:
    click.echo(f"run={quote(submission.parent)} submission={quote(submission.path)}")
    click.echo(f"action={decision.action} spare_jobs=({words(decision.spare_jobs)})")


def _adopt(arguments: tuple[str, ...], job: ThisJob, image: str, may_requeue: bool) -> Submission:
    """A wrapper given to sbatch by hand has its settings and its image frozen at its first start."""
    cluster = os.environ.get("CLUSTER") or (image_record() or {}).get("cluster", LOCAL)
    paths = read_cluster_paths(cluster)
    settings = load_launched_job(arguments, paths)
    run = RunFolder(settings["job.dump_folder"])
    earlier = [submission for submission in submissions_of(run.path) if submission.read()["jobs"] == [job.id]]
    if earlier and job.restarts:
        return earlier[-1]
    # Inside the container, a folder that is not bound does not exist.
    for path in settings.paths():
        if path != run.path and not path.exists() and path != Path(settings["data.cache_dir"] or "/").absolute():
            raise UserError(
                f"{path} is not there. If the host has it, name it in APPTAINER_BIND or use `oellm submit`."
            )
    if obstacle := run.obstacle():
        raise settings.error("job.dump_folder", f"cannot hold the run: {obstacle}. Is its folder in APPTAINER_BIND?")
    for warning in settings.warnings:
        console.warn(warning)
    submission = Submission.named_now(run.path)
    submission.path.mkdir(parents=True)
    freeze(settings, submission)
    submission.write(
        {
            "command": "train",
            "created": now(),
            "cluster": cluster,
            "image": image,
            "variables": {name: value for name, value in paths.variables().items() if "APPTAINER" not in name},
            "continue_by": "requeue" if may_requeue and settings["checkpoint.enable"] else "none",
            "max_tries": DEFAULT_TRIES,
            "jobs": [job.id],
        }
    )
    submission.register()
    return submission
