"""`train` against unmodified TorchTitan, in turn, on one device: the same model, weights, batches and precision."""

from __future__ import annotations

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from oellm import console
from oellm.config.load import load_job
from oellm.config.overrides import as_flags
from oellm.config.titan_keys import TITAN_KEYS
from oellm.data.loading.loader import Loader
from oellm.diagnostics import synthetic
from oellm.diagnostics.hardware import in_own_process, matmul_flops
from oellm.diagnostics.trial import OutOfMemory, Trial, own_caches, run_trial, train_trial
from oellm.errors import RunError
from oellm.launch.torchrun import allocator_settings
from oellm.planning.choices import for_device
from oellm.planning.plan import make_plan
from oellm.run.folder import RunFolder

# The keys that stock TorchTitan takes from our job.
_SHARED_KEYS = (
    "training.steps",
    "training.seq_len",
    "training.global_batch_size",
    "training.mixed_precision_param",
    "optimizer.lr",
    "metrics.log_freq",
    "compile.backend",
)
_STOCK_CONSTANT_LEARNING_RATE = {"lr_scheduler.warmup_steps": 0, "lr_scheduler.min_lr_factor": 1.0}
_STOCK_MODULE = "oellm.diagnostics.gpu_check.stock_torchtitan"
OURS = "oellm"
STOCK = "TorchTitan"
ROLES = ("oellm", "oellm_shipped", "oellm_as_the_best_baseline", "baseline_best", "baseline_shipped")


@dataclass(frozen=True)
class Contender:
    """A program with the settings that decide its speed."""

    program: str
    micro_batch: int
    activation_checkpointing: str = "none"
    compiled: bool = True
    tuned_allocator: bool = True

    def __str__(self) -> str:
        words = [f"micro-batch {self.micro_batch}", f"activation checkpointing {self.activation_checkpointing}"]
        words.append("compiled" if self.compiled else "eager")
        if not self.tuned_allocator:
            words.append("default allocator")
        return f"{self.program} ({', '.join(words)})"


@dataclass(frozen=True)
class Case:
    """A job, and the contenders that train it."""

    job: Mapping[str, Any]
    shipped_micro_batch: int  # TorchTitan's default of 8, or the most that fit.
    stock: tuple[Contender, ...]  # The fastest is the baseline at its best.
    ours: tuple[Contender, ...]  # The first has our defaults.
    repeats: int


# With these, oellm trains what stock TorchTitan trains.
_EVERY_CASE = {
    "model.enable_weight_tying": True,
    "optimizer.lr": 3e-4,
    "optimizer.decay_norms": True,
    "lr_scheduler.warm_steps": 0,
    "checkpoint.enable": False,
}
ON_GPU = Case(
    synthetic.settings(
        model={"flavor": "Qwen3-0.6B", "vocab_size": 151936},
        training={"device": "cuda", "seq_len": 4096, "global_batch_size": 16, "steps": 12},
        metrics={"log_freq": 2},
    ),
    shipped_micro_batch=4,
    stock=(Contender(STOCK, 8), Contender(STOCK, 4)),
    ours=(Contender(OURS, 8), Contender(OURS, 16)),
    repeats=2,
)
ON_CPU = Case(
    synthetic.settings(
        model={"dim": 160, "n_layers": 6, "n_heads": 5, "n_kv_heads": 5, "head_dim": 32, "hidden_dim": 480},
        training={"device": "cpu", "seq_len": 256, "global_batch_size": 8, "steps": 6},
        metrics={"log_freq": 1},
        compile={"components": ["model"]},  # Compiled, our loss needs a second buffer. The baseline compiles both.
    )
    | {"model.vocab_size": 50304},
    shipped_micro_batch=8,
    stock=tuple(Contender(STOCK, size, compiled=compiled) for compiled in (False, True) for size in (2, 4, 8)),
    ours=(Contender(OURS, 8, compiled=False), Contender(OURS, 8), Contender(OURS, 4)),
    repeats=3,
)


class Benchmark:
    """The trials of one case. Both programs read the same batches and start from the same weights."""

    def __init__(self, case: Case, scratch: Path) -> None:
        self._case = case
        self._scratch = scratch
        self._trials: dict[Contender, list[Trial]] = defaultdict(list)
        self._file = synthetic.write_job(scratch / "job", {**case.job, **_EVERY_CASE, "training.local_batch_size": 1})
        job = load_job(self._file, [f"--job.dump_folder={scratch / 'unused'}"])
        self._on_gpus = job["training.device"] == "cuda"
        job = for_device(job, self._on_gpus)
        plan = make_plan(job, 1)
        self._plan = plan
        job = plan.job
        batches = Loader(plan.dataset, plan.timeline()).read(1, job["training.steps"])
        np.stack([batches.inputs, batches.labels]).tofile(scratch / "batches.bin")
        stock = {"shape": asdict(plan.shape), "seed": job["debug.seed"], "device": job["training.device"]}
        (scratch / "stock.json").write_text(json.dumps(stock))

    def run(self) -> dict[str, Any]:
        """The `benchmark` of gpu-check.json."""
        job = self._plan.job
        peak_flops = in_own_process(matmul_flops, job["training.device"], job["training.mixed_precision_param"])
        roles = self._race()
        results = {role: self._result(roles[role], peak_flops) for role in ROLES}
        speed = {role: results[role]["tokens_per_second"] for role in ROLES}
        memory = {role: results[role]["memory_gib"] for role in ROLES}
        stock_losses = self._trials[roles["baseline_best"]][0].by_step("loss")
        our_losses = self._trials[roles["oellm"]][0].by_step("loss")
        return {
            "parameters": self._plan.parameters,
            "tokens_per_step": self._plan.tokens_per_step,
            "matmul_tflops": peak_flops / 1e12,
            **results,
            "speed_over_best": speed["oellm"] / speed["baseline_best"],
            "speed_over_shipped": speed["oellm_shipped"] / speed["baseline_shipped"],
            "memory_over_best": memory["oellm_as_the_best_baseline"] / memory["baseline_best"],
            "largest_loss_difference": max(abs(loss - our_losses[step]) for step, loss in stock_losses.items()),
            "tried": [self._result(contender, peak_flops) for contender, trials in self._trials.items() if trials],
        }

    def _race(self) -> dict[str, Contender]:
        """Run the trials, and return the contender of each role."""
        case = self._case
        default_mode = TITAN_KEYS["activation_checkpoint.mode"].default
        as_shipped = Contender(STOCK, case.shipped_micro_batch, default_mode, compiled=False, tuned_allocator=False)
        stock_shipped = self._fastest([as_shipped])
        stock_best = self._fastest(case.stock)
        our_best = self._fastest(case.ours)
        our_shipped = self._fastest(case.ours[:1])
        # Memory is compared at equal settings.
        like_stock = replace(
            our_best, micro_batch=stock_best.micro_batch, activation_checkpointing=stock_best.activation_checkpointing
        )
        self._fastest([like_stock])

        repeated = [stock_best, our_best]
        if not self._on_gpus:  # A CPU's pace varies more.
            repeated += [stock_shipped, our_shipped]
        for _ in range(case.repeats - 1):
            for contender in dict.fromkeys(repeated):
                self._try(contender)
        return dict(zip(ROLES, (our_best, our_shipped, like_stock, stock_best, stock_shipped)))

    def _fastest(self, contenders: Iterable[Contender]) -> Contender:
        speeds = {}
        for contender in contenders:
            try:
                if not self._trials[contender]:
                    self._try(contender)
            except OutOfMemory:
                console.note(f"{contender}: out of memory")
            else:
                speeds[contender] = self._trials[contender][0].tokens_per_second
        if not speeds:
            raise RunError("The benchmark does not fit in this device's memory.")
        return max(speeds, key=lambda contender: speeds[contender])

    def _try(self, contender: Contender) -> None:
        run = RunFolder(self._scratch / f"run-{len(list(self._scratch.glob('run-*')))}")
        settings = {
            "training.local_batch_size": contender.micro_batch,
            "activation_checkpoint.mode": contender.activation_checkpointing,
        }
        variables = own_caches(self._scratch / contender.program)
        if contender.program == OURS:
            trial = train_trial([self._file], run, {**settings, "compile.enable": contender.compiled}, 1, variables)
        else:
            if contender.tuned_allocator:
                variables |= allocator_settings(self._on_gpus)
            trial = run_trial(self._stock_command(run, settings, contender.compiled), run, variables)
        console.note(f"{contender}: {trial.tokens_per_second:,.0f} tokens/s, {trial.memory_gib:.2f} GiB")
        self._trials[contender].append(trial)

    def _stock_command(self, run: RunFolder, settings: Mapping[str, Any], compiled: bool) -> list[str]:
        shared = {key: self._plan.job[key] for key in _SHARED_KEYS}
        flags = as_flags({**settings, **shared, **_STOCK_CONSTANT_LEARNING_RATE, "job.dump_folder": str(run.path)})
        if compiled:
            flags.append("--compile.enable")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return [*torchrun, "-m", _STOCK_MODULE, str(self._scratch), *flags]

    def _result(self, contender: Contender, peak_flops: float) -> dict[str, Any]:
        trials = self._trials[contender]
        speeds = [trial.tokens_per_second for trial in trials]
        return {
            "settings": str(contender),
            "tokens_per_second": statistics.median(speeds),
            "repeats": speeds,
            "memory_gib": trials[-1].memory_gib,
            "share_of_matmul_peak": statistics.median(speeds) * self._plan.flops_per_token / peak_flops,
            "first_step_seconds": [trial.first_step_seconds for trial in trials],
        }


def describe(result: dict[str, Any]) -> list[str]:
    """The lines that say what `Benchmark.run` found. A contender that has two roles stands once."""
    lines = [f"{result['parameters']:,} parameters: large matmuls reach {result['matmul_tflops']:.3g} TFLOP/s"]
    for role in ROLES:
        each = result[role]
        lines.append(
            f"{each['settings']}: {each['tokens_per_second']:,.0f} tokens/s ({min(each['repeats']):,.0f} to "
            f"{max(each['repeats']):,.0f} in {len(each['repeats'])} run(s)), {each['memory_gib']:.2f} GiB, "
            f"{each['share_of_matmul_peak']:.0%} of that peak, first step after {min(each['first_step_seconds']):.1f} s"
        )
    lines.append(
        f"At their best, oellm has {result['speed_over_best']:.2f} times the speed of TorchTitan, in "
        f"{result['memory_over_best']:.0%} of its memory; at their defaults, {result['speed_over_shipped']:.2f} times."
    )
    return list(dict.fromkeys(lines))
