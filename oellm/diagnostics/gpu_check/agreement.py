"""The fast paths against the plain ones, on small models, several at a time."""

from __future__ import annotations

import functools
import importlib.util
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm.config.schema import FLOAT8
from oellm.diagnostics import synthetic
from oellm.diagnostics.gpu_check import kernels
from oellm.diagnostics.trial import Trial, train_trial
from oellm.processes import usable_cores
from oellm.run.folder import RunFolder

STEPS = 6
_MASKED = {"model.attn_mask_type": "block_causal"}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_custom": {"model.enable_weight_tying": True, "training.z_loss": 1e-4},
    "document masks": {**_MASKED, "activation_checkpoint.mode": "selective"},
    "gpt_plus with Muon": {"model.name": "gpt_plus", "model.attn_gate_type": "scalar", "optimizer.name": "Muon"},
    "experts": {**_MASKED, "model.moe_enabled": True, "model.moe_inter_dim": 128, "model.moe_top_k": 2},
}
_PLAIN = {"compile.enable": False, "training.mixed_precision_param": "float32"}


@dataclass(frozen=True)
class Size:
    device: str
    dtype: str
    backend: str
    dim: int
    length: int
    vocab_size: int
    models: tuple[str, ...]
    tolerance: float  # Relative, for one rounding to `dtype` at each operation.

    def job(self) -> dict[str, Any]:
        model = {"dim": self.dim, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": self.dim // 4}
        training = {"seq_len": self.length, "local_batch_size": 2, "global_batch_size": 8, "steps": STEPS}
        return synthetic.settings(
            model={**model, "vocab_size": self.vocab_size},
            training={**training, "device": self.device, "mixed_precision_param": self.dtype},
            compile={"enable": True, "backend": self.backend},
            optimizer={"lr": 1e-3},
        )


ON_GPU = Size("cuda", "bfloat16", "inductor", 256, 512, 8192, tuple(MODELS), tolerance=2e-2)
ON_CPU = Size("cpu", "float32", "aot_eager", 32, 32, 320, ("qwen3_custom",), tolerance=1e-4)


@dataclass(frozen=True)
class Finding:
    check: str
    limit: float
    error: float | None = None
    problem: str | None = None

    @property
    def holds(self) -> bool:
        return self.error is not None and self.error <= self.limit

    def __str__(self) -> str:
        outcome = self.problem or f"error {self.error:.2g}, at most {self.limit:g}"
        return f"{'ok' if self.holds else 'FAILED':7}{self.check}: {outcome}"


class Agreement:
    def __init__(self, size: Size, hardware: Mapping[str, Any], scratch: Path) -> None:
        self._size, self._hardware, self._scratch = size, hardware, scratch
        self._file = synthetic.write_job(scratch / "job", size.job())

    def run(self) -> Iterator[Finding]:
        with ThreadPoolExecutor(max(1, usable_cores() * 3 // 4)) as threads:
            yield from threads.map(lambda check: _judge(*check), self._checks())

    def _checks(self) -> Iterator[tuple[str, float, Callable[[], float]]]:
        size, bind = self._size, functools.partial
        kernel = (size.device, size.dtype, size.backend)
        yield "resumed against unbroken", 0.0, bind(self._resumed, 1)
        for model in size.models:
            yield f"compiled against eager float32, {model}", size.tolerance, bind(self._compiled, model, MODELS[model])
        loss = (kernels.fused_loss_error, *kernel, 2 * size.length, 4 * size.vocab_size + 1)
        yield "fused loss against the plain one", size.tolerance, bind(kernels.in_own_process, *loss)
        flex = (kernels.flex_attention_error, *kernel, 2 * size.length)
        yield "FlexAttention against the dense mask", size.tolerance, bind(kernels.in_own_process, *flex)
        if self._hardware["has_float8"] and importlib.util.find_spec("torchao"):
            float8 = {"model.converters": FLOAT8}
            yield "float8 against eager float32", 5 * size.tolerance, bind(self._compiled, "float8", {}, float8)
        if self._hardware["devices"] > 1 or size.device == "cpu":
            yield "two ranks against one in eager float32", size.tolerance, bind(self._compiled, "two", {}, ranks=2)
        if self._hardware["devices"] > 1:
            yield "resumed against unbroken, two ranks", 0.0, bind(self._resumed, 2)

    def _train(self, name: str, settings: Mapping[str, Any], ranks: int = 1) -> Trial:
        # Many of these run at once, so none gets a pool of compilers or threads.
        variables = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        return train_trial([self._file], RunFolder(self._scratch / name), settings, ranks, variables)

    def _compiled(
        self, name: str, model: Mapping[str, Any], fast: Mapping[str, Any] | None = None, ranks: int = 1
    ) -> float:
        with ThreadPoolExecutor(1) as beside:
            plain = beside.submit(self._train, f"{name}, plain", {**model, **_PLAIN})
            return difference(self._train(name, {**model, **(fast or {})}, ranks), plain.result())

    def _resumed(self, ranks: int) -> float:
        exact = {"debug.deterministic": True, "checkpoint.async_mode": "async", "checkpoint.interval": STEPS // 2}
        unbroken = self._train(f"resumed on {ranks}", exact, ranks)
        # As if the job had been killed before its last save.
        shutil.rmtree(RunFolder(self._scratch / f"resumed on {ranks}").checkpoints / f"step-{STEPS}")
        resumed = self._train(f"resumed on {ranks}", exact, ranks)
        return difference(resumed, unbroken) if resumed.lines[-1]["time"] > resumed.launched else math.inf


def difference(trial: Trial, reference: Trial) -> float:
    """The largest relative one, over each step's loss and gradient norm."""
    return max(
        abs(trial.by_step(figure)[step] / reference.by_step(figure)[step] - 1)
        for figure in ("loss", "grad_norm")
        for step in range(1, STEPS + 1)
    )


def _judge(check: str, limit: float, measure: Callable[[], float]) -> Finding:
    try:
        error = measure()
    except Exception as failure:  # One broken path must not hide the verdicts on the others.
        return Finding(check, limit, problem=f"{type(failure).__name__}: {failure}")
    return Finding(check, limit, error) if math.isfinite(error) else Finding(check, limit, problem="not finite")
