"""What the figures by layer cost: the time of one sample, over that of the steps between two samples."""

import statistics
import time

from oellm.config.schema import KEYS
from oellm.diagnostics import synthetic
from oellm.diagnostics.gpu_check import benchmark
from tests.speed.measure import Result
from tests.support.ranks import on_ranks, plan_for, work

STEPS = 7


def seconds_of_steps_and_samples(plan):
    """Every step is sampled. A step's time is without its sample's."""
    from oellm.training.loop import Loop
    from oellm.training.watching.layer_figures import LayerFigures

    seconds = {}

    def clock(owner, name):
        method = getattr(owner, name)

        def timed(*arguments):
            began = time.perf_counter()
            result = method(*arguments)
            seconds.setdefault(name, []).append(time.perf_counter() - began)
            return result

        setattr(owner, name, timed)

    clock(Loop, "_train_step")
    clock(LayerFigures, "before_update")
    clock(LayerFigures, "after_update")
    work(plan)
    samples = [before + after for before, after in zip(seconds["before_update"], seconds["after_update"])]
    return [whole - sample for whole, sample in zip(seconds["_train_step"], samples)], samples


def run(scratch):
    freq = KEYS["metrics.layer_freq"].default
    for sequences in (1, 4):  # With one, the extra pass has all the tokens of a step, which is the worst case.
        settings = {**benchmark.ON_CPU.job, "training.steps": STEPS, "metrics.layer_freq": 1}
        settings |= {"training.local_batch_size": sequences, "training.global_batch_size": sequences}
        job = synthetic.write_job(scratch / str(sequences), {**settings, "compile.enable": False})
        plan = plan_for(job, f"--job.dump_folder={scratch / f'run-{sequences}'}", "--checkpoint.enable=false")
        steps, samples = on_ranks(1, seconds_of_steps_and_samples, plan)[0]
        step, sample = statistics.median(steps[1:]), statistics.median(samples[1:])
        share = sample / (freq * step)
        ours = f"{1000 * sample:.0f} ms every {freq} steps ({share:.2%})"
        yield Result(f"{sequences} sequence(s) a step", ours, f"{step:.2f} s a step", "under 1%", share < 0.01)
