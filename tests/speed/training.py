"""`train` against unmodified TorchTitan: Qwen3-0.6B on a GPU, and without one 10M parameters on one core."""

import os
from unittest import mock

import torch

from oellm.diagnostics.gpu_check import benchmark
from tests.speed.measure import Result


def run(scratch):
    on_gpu = torch.cuda.is_available()
    with mock.patch.dict(os.environ, {} if on_gpu else {"OMP_NUM_THREADS": "1"}):
        result = benchmark.Benchmark(benchmark.ON_GPU if on_gpu else benchmark.ON_CPU, scratch).run()
    for line in benchmark.describe(result)[:-1]:
        yield Result(*line.split(": ", 1))
    faster, smaller, same = (1.15, 0.6, 2e-2) if on_gpu else (1.15, 0.5, 1e-4)
    shipped, best, memory = (result[key] for key in ("speed_over_shipped", "speed_over_best", "memory_over_best"))
    yield Result(
        "speed, both at their defaults", f"{shipped:.2f}x", "", "" if on_gpu else "1.8x", on_gpu or shipped >= 1.8
    )
    yield Result("speed, both at their best", f"{best:.2f}x", "", f"{faster}x", best >= faster)
    yield Result("memory over its best", f"{memory:.0%}", "", f"{smaller:.0%}", memory <= smaller)
    gap = result["largest_loss_difference"]
    yield Result("largest difference of a loss", f"{gap:.1g}", "", f"{same:g}", gap <= same)
    ours, theirs = (min(result[role]["first_step_seconds"]) for role in ("oellm", "baseline_best"))
    yield Result("launch to first step", f"{ours:.1f} s", f"{theirs:.1f} s", "no slower", ours <= theirs)
