"""`train` against unmodified TorchTitan, in turn, on one device: the same model, weights, batches and precision."""

from __future__ import annotations

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from oellm.diagnostics.gpu_check.budget import Budget, NotRun
from oellm.diagnostics.hardware import in_own_process, matmul_flops
from oellm.diagnostics.trial import TORCHRUN, OutOfMemory, Trial, own_caches, run_trial, train_trial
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
# The trials that a result names: oellm at its best, at its defaults and at the settings of TorchTitan's best; then
# TorchTitan at its best and at its defaults.
ROLES = ("oellm", "oellm_shipped", "oellm_as_the_best_baseline", "baseline_best", "baseline_shipped")
COMPARED_STEPS = 12  # Later on, two runs in bf16 drift apart by rounding alone.


@dataclass(frozen=True)
class Contender:
    """A program with the settings that decide its speed."""

    program: str
    micro_batch: int
    activation_checkpointing: str = "none"
    compiled: bool = True
    tuned_allocator: bool = True
    cuda_graphs: bool = False

    def __str__(self) -> str:
        words = [f"micro-batch {self.micro_batch}", f"activation checkpointing {self.activation_checkpointing}"]
        words.append("compiled" if self.compiled else "eager")
        if not self.tuned_allocator:
            words.append("default allocator")
        if self.cuda_graphs:
            words.append("CUDA graph")
        return f"{self.program} ({', '.join(words)})"


@dataclass(frozen=True)
class Case:
    """A job, and the contenders that train it."""

    job: Mapping[str, Any]
    shipped_micro_batch: int | None  # TorchTitan's default of 8, or the most that fit. None: defaults are not raced.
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
        training={"device": "cuda", "seq_len": 4096, "global_batch_size": 16, "steps": 8},
        metrics={"log_freq": 2},
    ),
    shipped_micro_batch=4,
    stock=(Contender(STOCK, 4), Contender(STOCK, 8)),
    ours=(Contender(OURS, 8), Contender(OURS, 16)),
    repeats=2,
)
SMALL_ON_GPU = Case(
    synthetic.settings(
        model={"flavor": "130Msci", "vocab_size": 50432},
        training={"device": "cuda", "seq_len": 4096, "global_batch_size": 4, "steps": 50},
        metrics={"log_freq": 5},  # The steps that check the graph lie before the first one that is timed.
    ),
    shipped_micro_batch=None,
    stock=(Contender(STOCK, 4),),
    ours=(Contender(OURS, 4, cuda_graphs=True),),
    repeats=1,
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

    def __init__(self, case: Case, scratch: Path, budget: Budget | None = None) -> None:
        self._budget = budget or Budget()
        self._left_out: dict[Contender, str] = {}  # With the reason.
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
        """One of the `benchmarks` of gpu-check.json. A role or a ratio is None if it has no trial."""
        job = self._plan.job
        with self._budget.spending() as seconds:
            operands = (job["training.device"], job["training.mixed_precision_param"])
            peak_flops = in_own_process(matmul_flops, *operands, seconds=seconds)
        roles = self._race()
        results = {role: self._result(each, peak_flops) for role, each in roles.items() if self._trials[each]}

        def ratio(figure: str, ours: str, stock: str) -> float | None:
            if ours in results and stock in results:
                return results[ours][figure] / results[stock][figure]
            return None

        our_trial, stock_trial = (self._trials[roles[role]][0] for role in ("oellm", "baseline_best"))
        return {
            "parameters": self._plan.parameters,
            "tokens_per_step": self._plan.tokens_per_step,
            "matmul_tflops": peak_flops / 1e12,
            **{role: results.get(role) for role in ROLES},
            "speed_over_best": ratio("tokens_per_second", "oellm", "baseline_best"),
            "speed_over_shipped": ratio("tokens_per_second", "oellm_shipped", "baseline_shipped"),
            "memory_over_best": ratio("memory_gib", "oellm_as_the_best_baseline", "baseline_best"),
            "memory_each_at_its_best": ratio("memory_gib", "oellm", "baseline_best"),
            "largest_loss_difference": loss_difference(our_trial, stock_trial),
            "tried": [self._result(contender, peak_flops) for contender, trials in self._trials.items() if trials],
            "left_out": {str(contender): reason for contender, reason in self._left_out.items()},
        }

    def _race(self) -> dict[str, Contender]:
        """Run the trials, and return the contender of each role. The sides take turns, in case the time runs out."""
        case = self._case
        for pair in itertools.zip_longest(case.stock, case.ours):
            for contender in filter(None, pair):
                self._try(contender)
        stock_best = self._fastest(case.stock)
        our_best = self._fastest(case.ours)
        # Memory is compared at equal settings.
        like_stock = replace(
            our_best, micro_batch=stock_best.micro_batch, activation_checkpointing=stock_best.activation_checkpointing
        )
        if like_stock not in case.ours:
            self._try(like_stock)
        roles = {"oellm": our_best, "oellm_as_the_best_baseline": like_stock, "baseline_best": stock_best}

        repeated = [stock_best, our_best]
        if case.shipped_micro_batch:
            default_mode = TITAN_KEYS["activation_checkpoint.mode"].default
            shipped = Contender(STOCK, case.shipped_micro_batch, default_mode, compiled=False, tuned_allocator=False)
            self._try(shipped)
            roles |= {"oellm_shipped": case.ours[0], "baseline_shipped": shipped}
            if not self._on_gpus:  # A CPU's pace varies more.
                repeated += [shipped, case.ours[0]]
        for _ in range(case.repeats - 1):
            for contender in dict.fromkeys(repeated):
                self._try(contender)
        return roles

    def _fastest(self, contenders: Sequence[Contender]) -> Contender:
        measured = [contender for contender in contenders if self._trials[contender]]
        if not measured:
            raise NotRun("; ".join(f"{contender}: {self._left_out[contender]}" for contender in contenders))
        return max(measured, key=lambda contender: self._trials[contender][0].tokens_per_second)

    def _try(self, contender: Contender) -> None:
        try:
            with self._budget.spending() as seconds:
                trial = self._train(contender, seconds)
        except OutOfMemory:
            self._left_out[contender] = "out of memory"
        except NotRun as reason:
            self._left_out[contender] = str(reason)
        else:
            console.note(f"{contender}: {trial.tokens_per_second:,.0f} tokens/s, {trial.memory_gib:.2f} GiB")
            self._trials[contender].append(trial)

    def _train(self, contender: Contender, seconds: float | None) -> Trial:
        run = RunFolder(self._scratch / f"run-{len(list(self._scratch.glob('run-*')))}")
        settings: dict[str, Any] = {
            "training.local_batch_size": contender.micro_batch,
            "activation_checkpoint.mode": contender.activation_checkpointing,
        }
        variables = own_caches(self._scratch / contender.program)
        if contender.program == OURS:
            settings |= {"compile.enable": contender.compiled, "training.cuda_graphs": contender.cuda_graphs}
            return train_trial([self._file], run, settings, 1, variables, seconds)
        if contender.tuned_allocator:
            variables |= allocator_settings(self._on_gpus)
        return run_trial(self._stock_command(run, settings, contender.compiled), run, variables, seconds)

    def _stock_command(self, run: RunFolder, settings: Mapping[str, Any], compiled: bool) -> list[str]:
        shared = {key: self._plan.job[key] for key in _SHARED_KEYS}
        flags = as_flags({**settings, **shared, **_STOCK_CONSTANT_LEARNING_RATE, "job.dump_folder": str(run.path)})
        if compiled:
            flags.append("--compile.enable")
        return [*TORCHRUN, "-m", _STOCK_MODULE, str(self._scratch), *flags]

    def _result(self, contender: Contender, peak_flops: float) -> dict[str, Any]:
        trials = self._trials[contender]
        speeds = [trial.tokens_per_second for trial in trials]
        return {
            "settings": str(contender),
            "tokens_per_second": statistics.median(speeds),
            "repeats": speeds,
            "used_cuda_graph": all(trial.by_step("cuda_graph") for trial in trials),
            "memory_gib": trials[-1].memory_gib,
            "share_of_matmul_peak": statistics.median(speeds) * self._plan.flops_per_token / peak_flops,
            "first_step_seconds": [trial.first_step_seconds for trial in trials],
        }


def loss_difference(ours: Trial, stock: Trial) -> float:
    """The largest difference of an early step's loss, or NaN if any is NaN."""
    our_losses = ours.by_step("loss")
    gaps = [loss - our_losses[step] for step, loss in stock.by_step("loss").items() if step <= COMPARED_STEPS]
    return float(np.abs(gaps).max())


def describe(result: dict[str, Any]) -> list[str]:
    """The lines that say what `Benchmark.run` found. A contender that has two roles stands once."""
    lines = [f"{result['parameters']:,} parameters: large matmuls reach {result['matmul_tflops']:.3g} TFLOP/s"]
    for each in filter(None, (result[role] for role in ROLES)):
        lines.append(
            f"{each['settings']}: {each['tokens_per_second']:,.0f} tokens/s ({min(each['repeats']):,.0f} to "
            f"{max(each['repeats']):,.0f} in {len(each['repeats'])} run(s)), {each['memory_gib']:.2f} GiB, "
            f"{each['share_of_matmul_peak']:.0%} of that peak, first step after {min(each['first_step_seconds']):.1f} s"
        )
        if "CUDA graph" in each["settings"] and not each["used_cuda_graph"]:
            lines[-1] += ", but it ran WITHOUT the graph"
    lines += [f"{contender}: left out: {reason}" for contender, reason in result["left_out"].items()]
    verdict = f"At their best, oellm has {result['speed_over_best']:.2f} times the speed of TorchTitan"
    if result["memory_over_best"]:
        verdict += f"; at TorchTitan's micro-batch it needs {result['memory_over_best']:.0%} of its memory"
    if result["speed_over_shipped"]:
        verdict += f"; at their defaults it has {result['speed_over_shipped']:.2f} times the speed"
    lines.append(f"{verdict}.")
    return list(dict.fromkeys(lines))
