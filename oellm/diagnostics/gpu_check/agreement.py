"""The fast paths against the plain ones, on small models, several at a time."""

from __future__ import annotations

import importlib.util
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from oellm.config.schema import FLOAT8
from oellm.diagnostics import synthetic
from oellm.diagnostics.finding import FAILED, OK, Finding
from oellm.diagnostics.gpu_check import kernels
from oellm.diagnostics.hardware import in_own_process
from oellm.diagnostics.trial import Trial, train_trial
from oellm.processes import usable_cores
from oellm.run.folder import RunFolder

STEPS = 6
# A sequence then holds many documents, so a document mask that has no effect changes the gradients a lot.
MEDIAN_DOCUMENT_LENGTH = 8
_MASKED = {"model.attn_mask_type": "block_causal"}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_custom": {"model.enable_weight_tying": True, "training.z_loss": 1e-4},
    "document masks": {**_MASKED, "activation_checkpoint.mode": "selective"},
    "gpt_plus with Muon": {"model.name": "gpt_plus", "model.attn_gate_type": "scalar", "optimizer.name": "Muon"},
    "experts": {**_MASKED, "model.moe_enabled": True, "model.moe_inter_dim": 128, "model.moe_top_k": 2},
}
# The reference trains on the CPU, with a dense document mask, so it shares no kernel with the GPU's side.
PLAIN = {"training.device": "cpu", "compile.enable": False, "training.mixed_precision_param": "float32"}


@dataclass(frozen=True)
class Size:
    """The small model that is compared on a kind of device."""

    device: str
    dtype: str
    backend: str
    dim: int
    seq_len: int
    vocab_size: int
    models: tuple[str, ...]
    tolerance: float  # Relative, for one rounding to `dtype` at each operation.

    def job(self) -> dict[str, Any]:
        model = {"dim": self.dim, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": self.dim // 4}
        training = {"seq_len": self.seq_len, "local_batch_size": 2, "global_batch_size": 8, "steps": STEPS}
        return synthetic.settings(
            model={**model, "vocab_size": self.vocab_size},
            training={**training, "device": self.device, "mixed_precision_param": self.dtype},
            compile={"enable": True, "backend": self.backend},
            optimizer={"lr": 1e-3},
        )


ON_GPU = Size("cuda", "bfloat16", "inductor", 256, seq_len=512, vocab_size=8192, models=tuple(MODELS), tolerance=2e-2)
ON_CPU = Size("cpu", "float32", "aot_eager", 32, seq_len=32, vocab_size=320, models=("qwen3_custom",), tolerance=1e-4)


@dataclass(frozen=True)
class Check:
    """One comparison. `measure` gives its relative error, which may be `limit` at most."""

    name: str
    limit: float
    measure: Callable[[], float]

    def run(self) -> Finding:
        try:
            error = self.measure()
        except Exception as failure:  # One broken path must not hide the verdicts on the others.
            return Finding(self.name, FAILED, f"{type(failure).__name__}: {failure}", limit=self.limit)
        if not math.isfinite(error):
            return Finding(self.name, FAILED, "not finite", limit=self.limit)
        verdict = OK if error <= self.limit else FAILED
        return Finding(self.name, verdict, f"error {error:.2g}, at most {self.limit:g}", error, self.limit)


class Agreement:
    """The comparisons that this hardware allows, and the short runs that they need."""

    def __init__(self, size: Size, hardware: Mapping[str, Any], scratch: Path) -> None:
        self._size = size
        self._hardware = hardware
        self._scratch = scratch
        self._file = synthetic.write_job(scratch / "job", size.job(), MEDIAN_DOCUMENT_LENGTH)

    def run(self) -> Iterator[Finding]:
        with ThreadPoolExecutor(max(1, usable_cores() * 3 // 4)) as threads:
            yield from threads.map(Check.run, self._checks())

    def _checks(self) -> Iterator[Check]:
        size = self._size
        yield Check("resumed against unbroken", 0.0, partial(self._resumed_error, ranks=1))
        for model in size.models:
            measure = partial(self.training_error, model, MODELS[model], fast={})
            yield Check(f"compiled against eager float32, {model}", size.tolerance, measure)

        operands = (size.device, size.dtype, size.backend, 2 * size.seq_len)
        measure = partial(in_own_process, kernels.fused_loss_error, *operands, 4 * size.vocab_size + 1)
        yield Check("fused loss against the plain one", size.tolerance, measure)
        measure = partial(in_own_process, kernels.flex_attention_error, *operands)
        yield Check("FlexAttention against the dense mask", size.tolerance, measure)

        if self._hardware["has_float8"] and importlib.util.find_spec("torchao"):
            measure = partial(self.training_error, "float8", {}, fast={"model.converters": FLOAT8})
            yield Check("float8 against eager float32", 5 * size.tolerance, measure)
        if self._hardware["devices"] > 1 or size.device == "cpu":
            measure = partial(self.training_error, "two", {}, fast={}, ranks=2)
            yield Check("two ranks against one in eager float32", size.tolerance, measure)
        if self._hardware["devices"] > 1:
            yield Check("resumed against unbroken, two ranks", 0.0, partial(self._resumed_error, ranks=2))

    def training_error(self, name: str, model: Mapping[str, Any], fast: Mapping[str, Any], ranks: int = 1) -> float:
        """The difference between `model` trained with the settings `fast`, and trained plainly on one rank."""
        with ThreadPoolExecutor(1) as beside:
            plain = beside.submit(self._train, f"{name}, plain", {**model, **PLAIN})
            return difference(self._train(name, {**model, **fast}, ranks), plain.result())

    def _resumed_error(self, ranks: int) -> float:
        name = f"resumed on {ranks}"
        exact = {"debug.deterministic": True, "checkpoint.async_mode": "async", "checkpoint.interval": STEPS // 2}
        unbroken = self._train(name, exact, ranks)
        # As if the job had been killed before its last save.
        shutil.rmtree(RunFolder(self._scratch / name).checkpoints / f"step-{STEPS}")
        resumed = self._train(name, exact, ranks)
        if resumed.lines[-1]["time"] <= resumed.launched:  # It trained nothing, and these are the first run's lines.
            return math.inf
        return difference(resumed, unbroken)

    def _train(self, name: str, settings: Mapping[str, Any], ranks: int = 1) -> Trial:
        # Many of these run at once, so none gets a pool of compilers or threads.
        variables = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        return train_trial([self._file], RunFolder(self._scratch / name), settings, ranks, variables)


def difference(trial: Trial, reference: Trial) -> float:
    """The largest relative difference of any step's loss or gradient norm."""
    return max(
        abs(trial.by_step(metric)[step] / reference.by_step(metric)[step] - 1)
        for metric in ("loss", "grad_norm")
        for step in range(1, STEPS + 1)
    )
