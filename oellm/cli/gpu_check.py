from __future__ import annotations

import sys
from pathlib import Path

import click

from oellm.cli.options import OUTPUT_FILE
from oellm.diagnostics.gpu_check import agreement
from oellm.diagnostics.gpu_check.record import check_and_record
from oellm.errors import UserError
from oellm.run.device import usable_gpus


@click.command("gpu-check")
@click.option("--output", type=OUTPUT_FILE, default="gpu-check.json", show_default=True)
@click.option("--no-benchmark", is_flag=True, help="Only compare results. The benchmark needs a card of 80 GB.")
@click.option("--cpu", is_flag=True, help="Run the same steps on CPUs, at a size that says nothing about speed.")
def command(output: Path, no_benchmark: bool, cpu: bool) -> None:
    """Compare the fast paths with the plain ones on this node's GPUs, then race stock TorchTitan.

    It needs no data and no network, and writes one JSON file. The exit code is 1 if a result differs.

    \b
    Example:
      oellm gpu-check --output gpu.json
    """
    if not output.absolute().parent.is_dir():
        raise UserError(f"{output.parent} is not a folder. Give another --output.")
    if not cpu and not usable_gpus("auto"):
        raise UserError("torch can use no GPU here. `oellm doctor` says why, and --cpu checks CPUs instead.")
    size = agreement.ON_CPU if cpu else agreement.ON_GPU
    if not check_and_record(size, output, with_benchmark=not no_benchmark, show=click.echo):
        sys.exit(1)
