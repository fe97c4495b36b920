"""`train` against unmodified TorchTitan, in turn, on one device: the same model, weights, batches and precision."""

from __future__ import annotations

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oellm import console
from oellm.config.load import load_job
from oellm.config.overrides import as_flags
from oellm.config.titan_keys import TITAN_KEYS
from oellm.data.loading.loader import Loader
from oellm.diagnostics import synthetic
from oellm.diagnostics.gpu_check.kernels import in_own_process, matmul_flops
from oellm.diagnostics.trial import OutOfMemory, Trial, own_caches, run_trial, train_trial
from oellm.errors import RunError
from oellm.launch.torchrun import allocator_settings
from oellm.planning.plan import make_plan
from oellm.run.device import settle_device
from oellm.run.folder import RunFolder

# What stock TorchTitan takes from the job. Its own schedule is made constant, as ours is here.
_SHARED = ["training.steps", "training.seq_len", "training.global_batch_size", "training.mixed_precision_param"]
_SHARED += ["optimizer.lr", "metrics.log_freq", "compile.backend"]
_CONSTANT_RATE = {"lr_scheduler.warmup_steps": 0, "lr_scheduler.min_lr_factor": 1.0}
ROLES = ("oellm", "oellm_shipped", "oellm_as_the_best_baseline", "baseline_best", "baseline_shipped")


class Contender(NamedTuple):
    is_ours: bool
    rows: int
    recomputation: str = "none"
    compiled: bool = True
    tuned_allocator: bool = True

    def __str__(self) -> str:
        allocator = "" if self.tuned_allocator else ", default allocator"
        settings = f"{self.rows} row(s), recomputation {self.recomputation}, {'compiled' if self.compiled else 'eager'}"
        return f"{'oellm' if self.is_ours else 'TorchTitan'} ({settings}{allocator})"


@dataclass(frozen=True)
class Case:
    job: Mapping[str, Any]
    shipped_rows: int  # TorchTitan's default of 8, or the most that fit.
    stock: tuple[Contender, ...]  # The fastest is the baseline at its best.
    ours: tuple[Contender, ...]  # The first has our defaults.
    repeats: int


_EVERY_CASE = {"model.enable_weight_tying": True, "optimizer.lr": 3e-4, "checkpoint.enable": False}
_EVERY_CASE |= {"lr_scheduler.warm_steps": 0, "optimizer.decay_norms": True}  # As stock TorchTitan is run.
ON_GPU = Case(
    synthetic.settings(
        model={"flavor": "Qwen3-0.6B", "vocab_size": 151936},
        training={"device": "cuda", "seq_len": 4096, "global_batch_size": 16, "steps": 12},
        metrics={"log_freq": 2},
    ),
    shipped_rows=4,
    stock=(Contender(False, 8), Contender(False, 4)),
    ours=(Contender(True, 8), Contender(True, 16)),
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
    shipped_rows=8,
    stock=tuple(Contender(False, rows, compiled=compiled) for compiled in (False, True) for rows in (2, 4, 8)),
    ours=(Contender(True, 8, compiled=False), Contender(True, 8), Contender(True, 4)),
    repeats=3,
)


class Comparison:
    def __init__(self, case: Case, scratch: Path) -> None:
        self._case, self._scratch = case, scratch
        self._trials: dict[Contender, list[Trial]] = defaultdict(list)
        self._file = synthetic.write_job(scratch / "job", {**case.job, **_EVERY_CASE, "training.local_batch_size": 1})
        job = load_job(self._file, [f"--job.dump_folder={scratch / 'unused'}"])
        self._on_gpus = job["training.device"] == "cuda"
        settle_device(job, self._on_gpus)
        self._plan = plan = make_plan(job, 1)
        batches = Loader(plan.dataset, plan.timeline()).read(1, job["training.steps"])
        np.stack([batches.inputs, batches.labels]).tofile(scratch / "batches.bin")
        stock = {"shape": asdict(plan.shape), "seed": job["debug.seed"], "device": job["training.device"]}
        (scratch / "stock.json").write_text(json.dumps(stock))

    def run(self) -> dict[str, Any]:
        case, job = self._case, self._plan.job
        peak = in_own_process(matmul_flops, job["training.device"], job["training.mixed_precision_param"])
        mode = TITAN_KEYS["activation_checkpoint.mode"].default
        shipped = self._fastest([Contender(False, case.shipped_rows, mode, compiled=False, tuned_allocator=False)])
        best = self._fastest(case.stock)
        ours, our_defaults = self._fastest(case.ours), self._fastest(case.ours[:1])
        alike = self._fastest([ours._replace(rows=best.rows, recomputation=best.recomputation)])
        for _ in range(case.repeats - 1):
            # A GPU's pace is steady.
            for contender in dict.fromkeys((best, ours, *([] if self._on_gpus else [shipped, our_defaults]))):
                self._try(contender)
        contenders = (ours, our_defaults, alike, best, shipped)
        figures = {role: self._figures(contender, peak) for role, contender in zip(ROLES, contenders)}
        rate = {role: each["tokens_per_second"] for role, each in figures.items()}
        theirs, our_losses = (self._trials[contender][0].by_step("loss") for contender in (best, ours))
        return {
            "parameters": self._plan.parameters,
            "tokens_per_step": self._plan.tokens_per_step,
            "matmul_tflops": peak / 1e12,
            **figures,
            "speed_over_best": rate["oellm"] / rate["baseline_best"],
            "speed_over_shipped": rate["oellm_shipped"] / rate["baseline_shipped"],
            "memory_over_best": self._trials[alike][-1].memory_gib / self._trials[best][-1].memory_gib,
            "largest_loss_difference": max(abs(loss - our_losses[step]) for step, loss in theirs.items()),
            "tried": [self._figures(contender, peak) for contender, trials in self._trials.items() if trials],
        }

    def _fastest(self, contenders: Iterable[Contender]) -> Contender:
        rates = {}
        for contender in contenders:
            try:
                rates[contender] = (self._trials[contender] or [self._try(contender)])[0].tokens_per_second
            except OutOfMemory:
                console.note(f"{contender}: out of memory")
        if not rates:
            raise RunError("The benchmark does not fit in this device's memory.")
        return max(rates, key=rates.__getitem__)

    def _try(self, contender: Contender) -> Trial:
        run = RunFolder(self._scratch / f"run-{len(list(self._scratch.glob('run-*')))}")
        settings = {"training.local_batch_size": contender.rows, "activation_checkpoint.mode": contender.recomputation}
        variables = own_caches(self._scratch / ("ours" if contender.is_ours else "stock"))
        if contender.is_ours:
            trial = train_trial([self._file], run, {**settings, "compile.enable": contender.compiled}, 1, variables)
        else:
            settings |= {key: self._plan.job[key] for key in _SHARED} | _CONSTANT_RATE
            flags = as_flags({**settings, "job.dump_folder": str(run.path)}) + ["--compile.enable"] * contender.compiled
            variables |= allocator_settings(self._on_gpus) if contender.tuned_allocator else {}
            launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            trial = run_trial(
                [*launcher, "-m", "oellm.diagnostics.gpu_check.stock_torchtitan", str(self._scratch), *flags],
                run,
                variables,
            )
        console.note(f"{contender}: {trial.tokens_per_second:,.0f} tokens/s, {trial.memory_gib:.2f} GiB")
        self._trials[contender].append(trial)
        return trial

    def _figures(self, contender: Contender, peak_flops: float) -> dict[str, Any]:
        trials = self._trials[contender]
        rates = [trial.tokens_per_second for trial in trials]
        return {
            "settings": str(contender),
            "tokens_per_second": statistics.median(rates),
            "repeats": rates,
            "memory_gib": trials[-1].memory_gib,
            "share_of_matmul_peak": statistics.median(rates) * self._plan.flops_per_token / peak_flops,
            "first_step_seconds": [trial.first_step_seconds for trial in trials],
        }


def describe(result: dict[str, Any]) -> list[str]:
    lines = [f"{result['parameters']:,} parameters: large products reach {result['matmul_tflops']:.3g} TFLOP/s"]
    for role in ROLES:
        each = result[role]
        line = (
            f"{each['settings']}: {each['tokens_per_second']:,.0f} tokens/s ({min(each['repeats']):,.0f} to "
            f"{max(each['repeats']):,.0f} in {len(each['repeats'])} run(s)), {each['memory_gib']:.2f} GiB, "
            f"{each['share_of_matmul_peak']:.0%} of that peak, first step after {min(each['first_step_seconds']):.1f} s"
        )
        lines += [line] * (line not in lines)
    return [
        *lines,
        f"At their best, oellm has {result['speed_over_best']:.2f} times the speed of TorchTitan, in "
        f"{result['memory_over_best']:.0%} of its memory; at their defaults, {result['speed_over_shipped']:.2f} times.",
    ]
