from __future__ import annotations

from pathlib import Path

import click

from oellm.errors import UserError
from oellm.files import write_bytes
from oellm.report.page import MARK, page, read_histories


@click.command("report")
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RUN...")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), default="report.html", show_default=True)
def command(runs: tuple[Path, ...], output: Path) -> None:
    """Write one self-contained HTML page about runs, live or finished. It needs no torch.

    \b
    Example:
      oellm report runs/first runs/second --output both.html
    """
    output, histories = output.expanduser().absolute(), read_histories(runs)
    if output.exists() and not (output.is_file() and _may_be_replaced(output)):
        raise UserError(f"{output} exists and is not a report. Give another --output.")
    output.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(output, page(histories).encode(errors="replace"))
    click.echo(output)


def _may_be_replaced(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MARK)) in (MARK.encode(), b"")
