from __future__ import annotations

import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from oellm import console
from oellm.config.job import Job
from oellm.diagnostics.gpu_check import agreement, kernels
from oellm.diagnostics.gpu_check import benchmark as comparison
from oellm.errors import RunError, UserError
from oellm.files import write_record
from oellm.run.device import usable_gpus
from oellm.run.folder import now
from oellm.versions import versions


@click.command("gpu-check")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), default="gpu-check.json", show_default=True)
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
    if not cpu and not usable_gpus(Job(output)):
        raise UserError("torch can use no GPU here. `oellm doctor` says why, and --cpu checks CPUs instead.")
    size, began = agreement.ON_CPU if cpu else agreement.ON_GPU, time.monotonic()
    hardware = kernels.in_own_process(kernels.hardware, size.device)
    record: dict[str, Any] = {"date": now(), "versions": versions(), "hardware": hardware, "checks": []}
    console.note(f"Checking on {hardware['devices']} x {hardware['device']}.")
    with tempfile.TemporaryDirectory(prefix="oellm-gpu-check-") as scratch:
        for finding in agreement.Agreement(size, hardware, Path(scratch) / "agreement").run():
            record["checks"].append({**asdict(finding), "holds": finding.holds})
            click.echo(finding)
        write_record(output, record)
        if not no_benchmark:
            finding = _race(size, Path(scratch) / "comparison", record)
            record["checks"].append({**asdict(finding), "holds": finding.holds})
            click.echo(finding)
    write_record(output, {**record, "seconds": time.monotonic() - began})
    console.note(f"Wrote {output} after {time.monotonic() - began:.0f} s.")
    sys.exit(not all(check["holds"] for check in record["checks"]))


def _race(size: agreement.Size, scratch: Path, record: dict[str, Any]) -> agreement.Finding:
    case = comparison.ON_GPU
    if size.device == "cpu":
        job = {**size.job(), "compile.enable": False, "metrics.log_freq": 1}
        case = replace(case, job=job, stock=case.stock[:1], ours=case.ours[:1], repeats=1)
    finding = agreement.Finding("losses against stock TorchTitan's", size.tolerance)
    try:
        record["benchmark"] = result = comparison.Comparison(case, scratch).run()
    except RunError as error:
        return replace(finding, problem=str(error))
    click.echo("\n".join(comparison.describe(result)))
    return replace(finding, error=result["largest_loss_difference"])
