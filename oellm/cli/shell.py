from __future__ import annotations

import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from oellm import console
from oellm.cli import cluster_options
from oellm.cluster.container import run_here
from oellm.cluster.slurm.sbatch_options import Options
from oellm.cluster.submitting.launched_job import load_launched_job
from oellm.config.job_paths import paths_of

DEFAULT_TIME = "30"  # Minutes. Every site's shortest limit allows it.


@click.command("shell", cls=cluster_options.TakesSbatchOptions)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[CONFIG]")
@cluster_options.allocation_options
def command(words: tuple[str, ...], **flags: Any) -> None:
    """Open a shell inside the image, in an interactive allocation of 30 minutes unless --time is given.

    With a job file, its paths are bound. On a node that you have already, nothing more is allocated.

    \b
    Example:
      oellm shell --partition develbooster --time 1:00:00
    """
    waiting = list(words)
    files = []
    passed_on: Options = {}
    while waiting:
        if waiting[0].startswith("-"):
            passed_on.update([cluster_options.take_sbatch_option(waiting)])
        else:
            files.append(waiting.pop(0))
    if flags["local"]:
        cluster_options.refuse_with_local(flags, passed_on)
    setup = cluster_options.setup_from(flags)
    needed = paths_of(load_launched_job(files, setup.paths)) if files else []
    # The copy for --dev must be where the compute node sees it.
    with tempfile.TemporaryDirectory(prefix=".oellm-shell-", dir=Path.cwd() if flags["dev"] else None) as scratch:
        container = setup.container(needed, None if flags["dry_run"] else Path(scratch))
        if flags["local"] or _is_on_own_node():
            if not flags["dry_run"] and not setup.profile.modules:
                container = run_here.for_this_machine(container)
            launch = run_here.container_command(container, None)
        else:
            flags["time"] = flags["time"] or DEFAULT_TIME
            resources = cluster_options.resources_from(flags, setup, passed_on)
            console.note(resources.summary())
            launch = run_here.interactive_command(container, resources)
        if flags["dry_run"]:
            click.echo(shlex.join(launch))
            return
        run_here.require_on_path(launch[0])
        sys.exit(run_here.run_in_foreground(launch))


def _is_on_own_node() -> bool:
    """Whether this is a compute node. Under salloc alone, a shell has a job and is still on the login node."""
    return "SLURM_JOB_ID" in os.environ and any(name in os.environ for name in ("SLURMD_NODENAME", "IDEV_PWD"))
