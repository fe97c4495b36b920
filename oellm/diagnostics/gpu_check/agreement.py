"""Running the comparisons of fast paths with plain ones, several at a time."""

from __future__ import annotations

import importlib.util
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from oellm.diagnostics import synthetic
from oellm.diagnostics.finding import FAILED, NOT_RUN, OK, Finding
from oellm.diagnostics.gpu_check import comparisons, kernels, updates
from oellm.diagnostics.gpu_check.budget import Budget, NotRun
from oellm.diagnostics.gpu_check.comparisons import COMPARISONS, STEPS, Comparison, Size
from oellm.diagnostics.gpu_check.sharing import obstacle_to_sharing
from oellm.diagnostics.hardware import in_own_process
from oellm.diagnostics.trial import Trial, own_caches, train_trial
from oellm.errors import RunError
from oellm.files import sha256_json
from oellm.processes import usable_cores
from oellm.run.device import SHARED_GPUS_VARIABLE
from oellm.run.folder import RunFolder

Value = TypeVar("Value")
_METRICS = "loss or gradient norm"
NAMES = ("resume", *(comparison.name for comparison in COMPARISONS), "resume-fsdp", "fused-loss", "flex-attention")


@dataclass(frozen=True)
class Gap:
    """How far two results lie apart, and how far they may."""

    subject: str
    error: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.error <= self.limit  # NaN does not.

    def __str__(self) -> str:
        return f"{self.subject} off by {self.error:.2g} (at most {self.limit:g})"


@dataclass(frozen=True)
class Check:
    name: str
    measure: Callable[[], list[Gap]]

    def run(self) -> Finding:
        try:
            gaps = self.measure()
        except NotRun as reason:
            return Finding(self.name, NOT_RUN, str(reason))
        except Exception as failure:  # One broken path must not hide the verdicts on the others.
            return Finding(self.name, FAILED, f"{type(failure).__name__}: {failure}")
        detail = ", ".join(map(str, gaps))
        if all(gap.holds for gap in gaps):
            return Finding(self.name, OK, detail)
        return Finding(self.name, FAILED, detail)


class Agreement:
    """The checks, and the short runs that they need."""

    def __init__(self, size: Size, hardware: Mapping[str, Any], scratch: Path, budget: Budget) -> None:
        self._size = size
        self._hardware = hardware
        self._scratch = scratch
        self._budget = budget
        self._file = synthetic.write_job(scratch / "job", size.job(), comparisons.MEDIAN_DOCUMENT_LENGTH)
        self._shared = _SharedResults()

    def run(self, names: Sequence[str]) -> Iterator[Finding]:
        """Yield the findings as they come."""
        checks = self.checks()
        with ThreadPoolExecutor(max(1, usable_cores() // 2)) as threads:  # A check keeps about two cores busy.
            futures = [threads.submit(checks[name].run) for name in names]
            try:
                yield from (future.result() for future in as_completed(futures))
            finally:  # After Ctrl-C, no further check begins.
                threads.shutdown(cancel_futures=True)

    def checks(self) -> dict[str, Check]:
        size = self._size
        operands = (size.device, size.dtype, size.backend, 2 * size.seq_len)
        fused_loss = partial(self._compare_kernel, kernels.fused_loss_error, *operands, 4 * size.vocab_size + 1)
        checks = [
            Check("resume", partial(self._compare_resumed, comparisons.RESUMED, ranks=1)),
            Check("resume-fsdp", partial(self._compare_resumed, comparisons.RESUMED_ON_SHARDS, ranks=2)),
            Check("fused-loss", fused_loss),
            Check("flex-attention", partial(self._compare_kernel, kernels.flex_attention_error, *operands)),
            *(Check(each.name, partial(self._compare_training, each)) for each in COMPARISONS),
        ]
        return {check.name: check for check in checks}

    def _compare_kernel(self, measure: Callable[..., float], *operands: Any) -> list[Gap]:
        return [Gap("result or gradient", self._measure_in_own_process(measure, *operands), self._size.tolerance)]

    def _measure_in_own_process(self, measure: Callable[..., float], *operands: Any) -> float:
        with self._budget.spending() as seconds:
            return in_own_process(measure, *operands, seconds=seconds)

    def _compare_training(self, comparison: Comparison) -> list[Gap]:
        self._require_gpu_and_packages(comparison)
        self._require_devices(comparison.ranks)
        settings = {**comparison.model, **comparison.fast}
        reference_settings = {**comparison.model, **comparison.reference}
        with ThreadPoolExecutor(1) as beside:
            reference = beside.submit(self._trained, reference_settings, ranks=1)
            trial = self._trained(settings, comparison.ranks)
        run = self._folder(settings, comparison.ranks)
        _require_fast_path(comparison, run, trial)
        gaps = [Gap(_METRICS, difference(trial, reference.result()), comparison.limit or self._size.tolerance)]
        if comparison.compares_updates and gaps[0].holds:
            reference_run = self._folder(reference_settings, ranks=1)
            error = self._measure_in_own_process(updates.update_error, run.checkpoints, reference_run.checkpoints)
            gaps.append(Gap("a matrix's update", error, self._size.update_tolerance))
        return gaps

    def _compare_resumed(self, settings: Mapping[str, Any], ranks: int) -> list[Gap]:
        self._require_devices(ranks)
        run = self._folder(settings, ranks)
        unbroken = self._train(run, settings, ranks)
        shutil.rmtree(run.checkpoints / f"step-{STEPS}")  # As if the job had been killed before its last save.
        resumed = self._train(run, settings, ranks)
        times = resumed.by_step("time")
        if not times[min(times)] < resumed.launched < times[STEPS]:
            raise RunError("The second run did not go on from the first one's checkpoint.")
        return [Gap(_METRICS, difference(resumed, unbroken), limit=0.0)]

    def _require_gpu_and_packages(self, comparison: Comparison) -> None:
        if comparison.needs_gpu and self._size.device != "cuda":
            raise NotRun("it needs a GPU")
        if comparison.needs_package and not importlib.util.find_spec(comparison.needs_package):
            raise NotRun(f"the package {comparison.needs_package} is not installed")
        if comparison.fast.get("model.converters") and not self._hardware["has_float8"]:
            raise NotRun("this card has no float8")

    def _require_devices(self, ranks: int) -> None:
        devices = self._hardware["devices"]
        if ranks <= devices:
            return
        with self._budget.spending() as seconds:
            obstacle = self._shared.get("sharing", partial(obstacle_to_sharing, self._size.device, seconds))
        if obstacle:
            raise NotRun(f"it needs {ranks} ranks on {devices} GPU(s), and {obstacle}")

    def _trained(self, settings: Mapping[str, Any], ranks: int) -> Trial:
        """A run that several comparisons need is trained once."""
        run = self._folder(settings, ranks)
        return self._shared.get(run.path.name, partial(self._train, run, settings, ranks))

    def _folder(self, settings: Mapping[str, Any], ranks: int) -> RunFolder:
        return RunFolder(self._scratch / sha256_json([settings, ranks])[:12])

    def _train(self, run: RunFolder, settings: Mapping[str, Any], ranks: int) -> Trial:
        # Many of these run at once, so none gets a pool of compilers or threads.
        variables = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1", **own_caches(self._scratch)}
        if ranks > self._hardware["devices"]:
            variables[SHARED_GPUS_VARIABLE] = str(self._hardware["devices"])
        with self._budget.spending() as seconds:
            return train_trial([self._file], run, settings, ranks, variables, seconds)


class _SharedResults:
    """Results that several threads ask for. The first does the work, and the others wait for it."""

    def __init__(self) -> None:
        self._results: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    def get(self, name: str, work: Callable[[], Value]) -> Value:
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._results:
                self._results[name] = work()
            return self._results[name]


def _require_fast_path(comparison: Comparison, run: RunFolder, trial: Trial) -> None:
    """A run that has fallen back to the plain path agrees perfectly. Its warnings say why it did."""
    log = (run.logs / "rank-0.log").read_text()
    lacks_graph = comparison.fast.get("training.cuda_graphs") and STEPS not in trial.by_step("cuda_graph")
    lacks_proof = comparison.proof and comparison.proof not in log
    if lacks_graph or lacks_proof:
        warnings = [line.partition(" WARNING ")[2] for line in log.splitlines() if " WARNING " in line]
        raise RunError(" ".join(["The run did not use the fast path.", *warnings[-3:]]))


def difference(trial: Trial, reference: Trial) -> float:
    """The largest relative difference of any step's loss or gradient norm, or NaN if any is NaN."""
    ratios = [
        trial.by_step(metric)[step] / reference.by_step(metric)[step]
        for metric in ("loss", "grad_norm")
        for step in range(1, STEPS + 1)
    ]
    return float(np.abs(np.array(ratios) - 1).max())
