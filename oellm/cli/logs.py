from __future__ import annotations

import contextlib
import sys

import click

from oellm import console
from oellm.cluster.monitoring.logs import log_files, read_logs
from oellm.cluster.monitoring.targets import find_target


@click.command("logs")
@click.argument("name", required=False, metavar="[RUN]")
@click.option("-f", "--follow", is_flag=True, help="Keep printing, from job to job, until the run ends.")
@click.option("-n", "--lines", type=click.IntRange(min=0), default=50, show_default=True)
def command(name: str | None, follow: bool, lines: int) -> None:
    """Print the end of a run's log. RUN is a run folder, its job file or a job id. Default: the latest.

    \b
    Example:
      oellm logs -f runs/first
    """
    target = find_target(name)
    if not log_files(target):
        console.note(f"{target.path} has no log yet. `oellm status` says why its job waits.")
    with contextlib.suppress(KeyboardInterrupt):
        for block in read_logs(target, lines, follow):
            sys.stdout.buffer.write(block)
            sys.stdout.buffer.flush()
