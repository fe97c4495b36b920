"""All of `gpu-check` in its order, and the JSON file that records it."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from oellm import console
from oellm.diagnostics.finding import FAILED, Finding
from oellm.diagnostics.gpu_check import benchmark
from oellm.diagnostics.gpu_check.agreement import Agreement, Check, Size
from oellm.diagnostics.hardware import describe_device, in_own_process
from oellm.errors import RunError
from oellm.files import write_record
from oellm.run.folder import now
from oellm.versions import versions

_SAME_LOSSES = "losses against stock TorchTitan's"


def check_and_record(size: Size, output: Path, with_benchmark: bool, show: Callable[[str], None]) -> bool:
    """Run the checks, `show` each result as it comes, write `output`, and return whether all passed."""
    began = time.monotonic()
    hardware = in_own_process(describe_device, size.device)
    record: dict[str, Any] = {"date": now(), "versions": versions(), "hardware": hardware, "checks": []}

    def add(finding: Finding) -> None:
        record["checks"].append(_as_json(finding))
        show(f"{finding.verdict:7}{finding.check}: {finding.detail}")

    console.note(f"Checking on {hardware['devices']} x {hardware['device']}.")
    with tempfile.TemporaryDirectory(prefix="oellm-gpu-check-") as scratch:
        for finding in Agreement(size, hardware, Path(scratch, "agreement")).run():
            add(finding)
        write_record(output, record)  # The benchmark may meet the job's time limit.
        if with_benchmark:
            try:
                result = benchmark.Benchmark(_case_for(size), Path(scratch, "benchmark")).run()
            except RunError as error:
                add(Finding(_SAME_LOSSES, FAILED, str(error), limit=size.tolerance))
            else:
                record["benchmark"] = result
                show("\n".join(benchmark.describe(result)))
                add(Check(_SAME_LOSSES, size.tolerance, lambda: result["largest_loss_difference"]).run())
    seconds = time.monotonic() - began
    write_record(output, {**record, "seconds": seconds})
    console.note(f"Wrote {output} after {seconds:.0f} s.")
    return all(check["holds"] for check in record["checks"])


def _case_for(size: Size) -> benchmark.Case:
    """The benchmark for GPUs. On CPUs it takes the same steps, once each and with a tiny model."""
    case = benchmark.ON_GPU
    if size.device == "cuda":
        return case
    job = {**size.job(), "compile.enable": False, "metrics.log_freq": 1}
    return replace(case, job=job, stock=case.stock[:1], ours=case.ours[:1], repeats=1)


def _as_json(finding: Finding) -> dict[str, Any]:
    return {
        "check": finding.check,
        "limit": finding.limit,
        "error": finding.error,
        "problem": finding.detail if finding.error is None else None,
        "holds": not finding.has_failed,
    }
