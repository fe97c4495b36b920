from __future__ import annotations

from pathlib import Path

import click

from oellm import console
from oellm.cli.options import OUTPUT_FILE
from oellm.cluster.monitoring.targets import locate, runs_in
from oellm.cluster.submitting.submission import submissions_of
from oellm.errors import UserError
from oellm.files import write_bytes
from oellm.report.page import MARK, page, read_histories
from oellm.run.folder import RunFolder


@click.command("report")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--output", type=OUTPUT_FILE, default="report.html", show_default=True)
def command(runs: tuple[str, ...], output: Path) -> None:
    """Write one self-contained HTML page about runs, live or finished. It needs no torch.

    A folder of runs, such as a sweep's, stands for all of them.

    \b
    Example:
      oellm report runs/first runs/second --output both.html
    """
    output = output.expanduser().absolute()
    histories = read_histories(_started(runs))
    if output.exists() and not (output.is_file() and _may_be_replaced(output)):
        raise UserError(f"{output} exists and is not a report. Give another --output.")
    output.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(output, page(histories).encode(errors="replace"))
    click.echo(output)


def _started(names: tuple[str, ...]) -> list[Path]:
    """The named runs, without those that still wait in the queue."""
    runs = []
    for folder in map(locate, names):
        runs += runs_in(folder) or [RunFolder(folder)]
    waiting = [run for run in runs if not run.status.exists() and submissions_of(run.path)]
    if len(waiting) == len(runs):
        raise UserError(f"{runs[0].path} has not started, so there is nothing to report. See `oellm status`.")
    for run in waiting:
        console.warn(f"{run.path} has not started, and is left out.")
    return [run.path for run in runs if run not in waiting]


def _may_be_replaced(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MARK)) in (MARK.encode(), b"")
