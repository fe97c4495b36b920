from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from oellm.cli.options import COUNT, TAKES_OVERRIDES, json_option, print_json
from oellm.cluster.monitoring.targets import locate
from oellm.config.key import show
from oellm.diagnostics.reproduce import reproduce
from oellm.errors import UserError
from oellm.run.folder import RunFolder


@click.command("reproduce", context_settings=TAKES_OVERRIDES)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="RUN [--section.key=value ...]")
@click.option("--from-step", type=click.IntRange(min=0), help="Start from this checkpoint. Default: the run's start.")
@click.option("--steps", type=COUNT, default=20, show_default=True, help="How many steps to replay at most.")
@click.option("--nproc", type=COUNT, help="Ranks on this node. Default: as many as make the run's own number.")
@click.option(
    "--scratch",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    help="Where the replay's files go until it ends. Default: TMPDIR; on several nodes, beside the run.",
)
@json_option
def command(
    arguments: tuple[str, ...],
    from_step: int | None,
    steps: int,
    nproc: int | None,
    scratch: Path | None,
    as_json: bool,
) -> None:
    """Replay steps of a run, and compare the losses. The run is left as it is. Exits 1 if they differ.

    \b
    Example:
      oellm reproduce runs/first --from-step 500 --steps 10
    """
    if not arguments or arguments[0].startswith("-"):
        raise UserError("Give the run folder first, as in `oellm reproduce runs/first`.")
    for flag in arguments[1:]:
        # A key may be spelt with - or _. Replacing them turns the flag's leading -- into __ too.
        if flag.replace("-", "_").startswith(("__job.dump_folder", "__training.steps", "__training.tokens")):
            raise UserError(f"A replay sets {flag.partition('=')[0][2:]} itself. Use --scratch or --steps.")
    report = reproduce(RunFolder(locate(arguments[0])), from_step, steps, nproc, scratch, arguments[1:])
    if report is None:  # Only the first node reports.
        return
    if as_json:
        print_json(report)
    else:
        click.echo("\n".join(_describe(report)))
    sys.exit(0 if report["identical"] else 1)


def _describe(report: dict[str, Any]) -> list[str]:
    steps = f"steps {report['first_step']} to {report['last_step']}"
    changes = [f"  {name}: {show(then)} then, {show(now)} now" for name, (then, now) in report["changed"].items()]
    if report["identical"]:
        lines = [f"The losses of {steps} are identical."]
        if changes:
            lines += ["They are so although these changed:", *changes]
        return lines
    first = report["first_difference"]
    lines = [
        f"Step {first['step']} is the first that differs: its loss was {first['recorded']} and is {first['replayed']}.",
        f"The largest difference in {steps} is {report['largest_difference']:.3g}.",
    ]
    if changes:
        return [*lines, "What changed:", *changes]
    unexplained = (
        "Nothing that the run recorded has changed. Kernels may differ from run to run (on GPUs, train with "
        "debug.deterministic), or tokens may have been damaged in place (`oellm data verify`)."
    )
    return [*lines, unexplained]
