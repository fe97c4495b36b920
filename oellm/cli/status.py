from __future__ import annotations

import click

from oellm import console
from oellm.cli.options import json_option, print_json
from oellm.cluster.monitoring.status import describe, in_lines
from oellm.cluster.monitoring.targets import Target, find_target, find_targets
from oellm.cluster.slurm import commands as slurm
from oellm.cluster.submitting.submission import registered_submissions


@click.command("status")
@click.argument("names", nargs=-1, metavar="[RUN ...]")
@json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """Show step, loss, speed, time left, GPU use, and why a job is waiting.

    A RUN is a run folder, a folder of runs, a job file or a job id. Without one: all that is queued, else the latest.

    \b
    Example:
      oellm status runs/first
    """
    targets = find_targets(names) if names else [find_target(None)]
    queue: list[slurm.QueuedJob] | None = []
    if any(target.jobs or not names for target in targets):
        try:
            queue = slurm.own_jobs(colleagues=[user for target in targets for user in target.users])
        except slurm.SlurmUnavailableError as error:
            console.warn(f"{error} This is what the run folder says.")
            queue = None
    if not names and queue:
        ids = {job.id for job in queue}
        queued = [Target.of(s) for s in registered_submissions() if ids.intersection(s.jobs())]
        targets = list({target.path: target for target in queued}.values()) or targets
    reports = [describe(target, queue) for target in targets]
    if as_json:
        print_json(reports)
    else:
        click.echo("\n".join(line for report in reports for line in in_lines(report)))
