from __future__ import annotations

import sys
from pathlib import Path

import click

from oellm.cli.options import OUTPUT_FILE
from oellm.diagnostics.gpu_check import comparisons
from oellm.diagnostics.gpu_check.checking import BENCHMARKS, NAMES, check_and_record
from oellm.errors import UserError
from oellm.run.device import usable_gpus

MINUTES_ON_GPUS = 8


@click.command("gpu-check")
@click.option("--output", type=OUTPUT_FILE, default="gpu-check.json", show_default=True)
@click.option(
    "--only", type=click.Choice(NAMES), multiple=True, metavar="CHECK", help=f"Repeatable. One of: {', '.join(NAMES)}."
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, 24 * 60, min_open=True),
    help=f"What is not done by then is reported as not run.  [default: {MINUTES_ON_GPUS}; no limit with --cpu]",
)
@click.option("--no-benchmark", is_flag=True, help="Only compare results. The benchmarks need a card of 80 GB.")
@click.option("--cpu", is_flag=True, help="Run the same steps on CPUs, at a size that says nothing about speed.")
def command(output: Path, only: tuple[str, ...], minutes: float | None, no_benchmark: bool, cpu: bool) -> None:
    """Compare the fast paths and every parallelism with the plain path on this node's GPUs, then race stock TorchTitan.

    One GPU is enough. It needs no data and no network, and writes one JSON file that is safe to pass on. The exit code
    is 1 if a check fails.

    \b
    Example:
      oellm gpu-check --output gpu.json
    """
    if not output.absolute().parent.is_dir():
        raise UserError(f"{output.parent} is not a folder. Give another --output.")
    if only and no_benchmark:
        raise UserError("Give --only or --no-benchmark, not both.")
    if not cpu and not usable_gpus("auto"):
        raise UserError("torch can use no GPU here. `oellm doctor` says why, and --cpu checks CPUs instead.")
    asked = only or NAMES
    if no_benchmark:
        asked = tuple(name for name in NAMES if name not in BENCHMARKS)
    size = comparisons.ON_CPU
    if not cpu:
        size = comparisons.ON_GPU
        minutes = minutes or MINUTES_ON_GPUS
    if not check_and_record(size, asked, minutes, output, show=click.echo):
        sys.exit(1)
