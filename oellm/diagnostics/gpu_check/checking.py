"""All of `gpu-check` in its order: the comparisons side by side, and then the benchmarks, each alone on the card."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from oellm import console
from oellm.diagnostics.finding import NOT_RUN, Finding
from oellm.diagnostics.gpu_check import agreement, benchmark
from oellm.diagnostics.gpu_check.agreement import Agreement, Check, Gap
from oellm.diagnostics.gpu_check.budget import Budget
from oellm.diagnostics.gpu_check.comparisons import Size
from oellm.diagnostics.gpu_check.record import Record
from oellm.diagnostics.hardware import describe_device, in_own_process

BENCHMARKS = {
    "speed-130M": benchmark.SMALL_ON_GPU,
    "speed-0.6B": replace(benchmark.ON_GPU, shipped_micro_batch=None, repeats=1),
}
NAMES = (*agreement.NAMES, *BENCHMARKS)
COMPARISONS_SHARE = 0.5  # Of the time, if benchmarks follow. They also get what the comparisons leave.
CLOSING_SECONDS = 5

Show = Callable[[str], None]


def check_and_record(size: Size, asked: Sequence[str], minutes: float | None, output: Path, show: Show) -> bool:
    """Run the checks that are `asked` for, `show` each result as it comes, and return whether none has failed."""
    began = time.monotonic()
    whole_budget = comparisons_budget = Budget()
    if minutes is not None:
        whole_budget = comparisons_budget = Budget(60 * minutes - CLOSING_SECONDS)
        if set(asked) & set(BENCHMARKS):
            comparisons_budget = Budget(60 * minutes * COMPARISONS_SHARE)
    hardware = in_own_process(describe_device, size.device)
    console.note(f"Checking on {hardware['devices']} x {hardware['device']}.")
    record = Record(output, hardware, NAMES)
    for name in NAMES:
        if name not in asked:
            record.add(Finding(name, NOT_RUN, "it was not asked for"))

    def add(finding: Finding) -> None:
        record.add(finding)
        show(f"{finding.verdict:8}{finding.check}: {finding.detail}")

    def race(name: str, scratch: Path) -> list[Gap]:
        result = benchmark.Benchmark(_at_size(BENCHMARKS[name], size), scratch, whole_budget).run()
        record.add_benchmark(name, result)
        show("\n".join(benchmark.describe(result)))
        return [Gap("loss against TorchTitan's", result["largest_loss_difference"], size.tolerance)]

    # The compilers of a run that was stopped may still be writing there.
    with tempfile.TemporaryDirectory(prefix="oellm-gpu-check-", ignore_cleanup_errors=True) as scratch:
        comparisons = Agreement(size, hardware, Path(scratch, "agreement"), comparisons_budget)
        for finding in comparisons.run([name for name in agreement.NAMES if name in asked]):
            add(finding)
        for name in BENCHMARKS:
            if name in asked:
                add(Check(name, partial(race, name, Path(scratch, name))).run())
    counts = record.counts()
    show(", ".join(f"{count} {result}" for result, count in counts.items()) + ".")
    console.note(f"Wrote {output} after {time.monotonic() - began:.0f} s.")
    return counts["failed"] == 0


def _at_size(case: benchmark.Case, size: Size) -> benchmark.Case:
    """On CPUs a benchmark takes the same steps with a tiny model, and with one contender on each side."""
    if size.device == "cuda":
        return case
    job = {**size.job(), "compile.enable": False, "metrics.log_freq": 1}
    ours = replace(case.ours[0], micro_batch=case.stock[0].micro_batch)
    return replace(case, job=job, stock=case.stock[:1], ours=(ours,))
