"""The command that batch scripts call. Each subcommand reads `scontrol show job`, and prints shell assignments."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from oellm.cli.options import COUNT
from oellm.cluster.monitoring import continuation
from oellm.cluster.monitoring.continuation import Decision, ThisJob
from oellm.cluster.submitting.adoption import adopt
from oellm.cluster.submitting.script import quote, words
from oellm.cluster.submitting.submission import Submission
from oellm.run.node_faults import FOLDER_VARIABLE


@click.group("allocation")
def command() -> None:
    """For the batch scripts: whether this allocation trains, and whether another follows."""


@command.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--image", required=True)
@click.option("--history", default="")
@click.option("--may-requeue", is_flag=True)
@click.option("--nproc", type=COUNT)
@click.option("--dataset")
def begin(
    arguments: tuple[str, ...], image: str, history: str, may_requeue: bool, nproc: int | None, dataset: str | None
) -> None:
    job = ThisJob.from_environment(sys.stdin.read())
    submission = Submission(Path(arguments[0] if arguments else ".").absolute().parent)
    if not _is_job_of(submission, job):  # The user gave a wrapper script to sbatch.
        submission = adopt(arguments, job, image, may_requeue, dataset)
    decision = continuation.begin(submission, job, history)
    record = submission.read()
    for name, value in {**record.get("variables", {}), FOLDER_VARIABLE: submission.faults}.items():
        click.echo(f"export {name}={quote(value)}")
    train = [str(submission.job_file)]
    if nproc:
        train.append(f"--nproc={nproc}")
    click.echo(f"image={quote(record['image'])} allocation={job.allocation} arguments=({words(train)})")
    _answer(submission, decision)


@command.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--exit-code", type=int, required=True)
def end(folder: Path, exit_code: int) -> None:
    submission = Submission(folder)
    _answer(submission, continuation.end(submission, ThisJob.from_environment(sys.stdin.read()), exit_code))


def _is_job_of(submission: Submission, job: ThisJob) -> bool:
    if not submission.exists():
        return False
    return not submission.read()["jobs"] or job.id in submission.jobs()


def _answer(submission: Submission, decision: Decision) -> None:
    click.echo(f"run={quote(submission.parent)} submission={quote(submission.path)}")
    click.echo(f"action={decision.action} spare_jobs=({words(decision.spare_jobs)})")
    click.echo(f"later_jobs=({words(decision.later_jobs)}) next_time={quote(decision.next_time)}")
    click.echo(f"last_allocation={quote(decision.last_allocation)} last_node={quote(decision.last_node)}")
