"""What training pays for besides its arithmetic: the bookkeeping of a step, and the pause for a checkpoint."""

import statistics
import time
from collections import defaultdict

from oellm.diagnostics import synthetic
from oellm.diagnostics.gpu_check import benchmark
from tests.speed.measure import Result
from tests.support.ranks import on_ranks, plan_for, work

STEPS = 11
# 105M parameters make a checkpoint of 1.3 GB. Saves lie far enough apart for one to end before the next.
LARGE = {"model.dim": 768, "model.n_layers": 12, "model.n_heads": 12, "model.n_kv_heads": 12, "model.hidden_dim": 2048}
LARGE |= {"model.vocab_size": 16384, "training.seq_len": 32, "training.local_batch_size": 1, "training.steps": 4}


def seconds_in_methods(plan):
    """By method, the time of each call."""
    from oellm.optim.optimizers import Optimizers
    from oellm.training.checkpoints import Checkpoints
    from oellm.training.loop import Loop
    from oellm.training.step import Step

    seconds = defaultdict(list)

    def clock(owner, name, before=lambda self: None):
        method = getattr(owner, name)

        def timed(self, *arguments, **options):
            before(self)
            began = time.perf_counter()
            result = method(self, *arguments, **options)
            seconds[name].append(time.perf_counter() - began)
            return result

        setattr(owner, name, timed)

    clock(Loop, "_train_step")
    clock(Loop, "_log_save_and_evaluate")
    clock(Step, "forward_backward")
    for name in ("step", "squared_norm_share"):
        clock(Optimizers, name)
    clock(Checkpoints, "save", before=Checkpoints.wait)
    work(plan)
    return dict(seconds)


def run(scratch):
    def timed(job, name, *overrides):
        return on_ranks(1, seconds_in_methods, plan_for(job, f"--job.dump_folder={scratch / name}", *overrides))[0]

    settings = {**benchmark.ON_CPU.job, "model.enable_weight_tying": True, "training.local_batch_size": 8}
    job = synthetic.write_job(scratch / "small", {**settings, "training.steps": STEPS, "metrics.log_freq": 10})
    seconds = {
        name: sum(calls[1:]) / (STEPS - 1)
        for name, calls in timed(job, "steps", "--checkpoint.enable=false", "--training.skip_spikes").items()
    }
    whole = seconds.pop("_train_step") + seconds.pop("_log_save_and_evaluate")
    rest = whole - sum(seconds.values())
    ours = f"{1000 * rest:.1f} ms ({rest / whole:.2%})"
    yield Result("loader, metrics, guards, stop check", ours, f"{whole:.2f} s a step", "under 1%", rest < whole / 100)

    job = synthetic.write_job(scratch / "large", {**LARGE, "checkpoint.interval": 1, "checkpoint.keep_latest_k": 1})
    waits, (first, *later) = (
        timed(job, way, f"--checkpoint.async_mode={way}")["save"] for way in ("disabled", "async")
    )
    wait, pause = statistics.median(waits), statistics.median(later)
    ours = f"{pause:.2f} s ({pause / wait:.0%}), the first {first:.2f} s"
    yield Result("pause for an asynchronous save", ours, f"{wait:.2f} s", "under 20%", pause < wait / 5)
