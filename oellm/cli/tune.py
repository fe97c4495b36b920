from __future__ import annotations

import click
import tomli_w

from oellm import console
from oellm.cli.options import TAKES_OVERRIDES, job_arguments, json_option, nproc_option, print_json
from oellm.config.job import as_tables
from oellm.diagnostics.tune.tuning import tune


@click.command("tune", context_settings=TAKES_OVERRIDES)
@job_arguments
@nproc_option
@click.option("--steps", type=click.IntRange(min=6), default=8, show_default=True, help="Steps of each trial.")
@click.option(
    "--minutes", type=click.FloatRange(min=0), default=20, show_default=True, help="No trial starts after this time."
)
@json_option
def command(arguments: tuple[str, ...], nproc: int | None, steps: int, minutes: float, as_json: bool) -> None:
    """Try micro-batch sizes, activation checkpointing and sharding here, and print the fastest settings.

    The global batch stays. A trial may run out of memory. Neither the job file nor its run folder is changed.

    \b
    Examples:
      oellm tune job.toml
      oellm submit --nodes 2 --time 30 tune job.toml
    """
    result = tune(arguments, nproc, steps, minutes)
    if result is None:  # Only the first node reports.
        return
    if not result["complete"]:
        console.warn(f"The search was cut short after {minutes:g} minutes. --minutes gives it more.")
    if as_json:
        print_json(result)
        return
    speed = result["tokens_per_second"]
    if speed_as_written := result["tokens_per_second_as_written"]:
        click.echo(f"# {speed:,.0f} tokens a second: {speed / speed_as_written:.2f} times the job's own.")
    else:
        click.echo(f"# {speed:,.0f} tokens a second: the job's own do not fit.")
    best = {key: value for key, value in result["best"].items() if value is not None}
    click.echo(tomli_w.dumps(as_tables(best)), nl=False)
