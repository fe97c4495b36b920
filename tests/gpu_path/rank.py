"""One rank of the real training loop, on a fake GPU."""

import contextlib
import os

import torch
from torch._dynamo.utils import counters

from oellm.config.load import load_job
from oellm.parallel import shards
from oellm.planning.choices import for_device
from oellm.planning.estimate import GIB, estimate_memory
from oellm.planning.plan import make_plan
from oellm.run.layout import Layout
from oellm.training import loop
from oellm.training.stopping import StopWatch
from tests.gpu_path import mistakes, stand_ins
from tests.gpu_path.fake_gpu import FakeGpu
from tests.gpu_path.simulator import Findings, RankError

GPUS_ON_NODE = 4


class _SeenEnoughError(Exception):
    pass


def simulate(job_file, place, plant):
    plan = make_plan(for_device(load_job(job_file), on_gpus=True), place.ranks)
    plan.run.path.mkdir(parents=True)
    gpu = _make_gpu(plan, place)
    if plant:
        getattr(mistakes, plant)()
    findings = Findings()
    _watch_second_step(gpu, findings)
    layout = Layout("simulated", nodes=max(1, place.ranks // GPUS_ON_NODE))
    try:
        with gpu, contextlib.suppress(_SeenEnoughError):
            loop.train(plan, layout, StopWatch(plan.run, layout.allocation, reads_file=False))
    except Exception as error:  # Not all of torch's errors can be sent to another process.
        raise RankError(f"{type(error).__name__}: {error}") from error
    return findings


def _make_gpu(plan, place):
    index = place.rank % GPUS_ON_NODE
    os.environ.update(RANK=str(place.rank), LOCAL_RANK=str(index), OELLM_CACHE_DIR=str(plan.run.path / "cache"))
    gpu = FakeGpu(torch.device("cuda", index), place.card.capability)
    stand_ins.for_driver(gpu, place.card)
    stand_ins.for_kernels(gpu)
    stand_ins.for_other_ranks(place)
    stand_ins.for_routing(gpu)
    sequences = plan.job["parallelism.pipeline_parallel_microbatch_size"]
    own_length = plan.job["training.seq_len"] // plan.degrees.tensor
    stand_ins.for_other_stages((sequences, own_length, plan.shape.dim), torch.bfloat16)
    shards.fill = lambda *_: None  # The host would draw billions of initial weights.
    return gpu


def _watch_second_step(gpu, findings):
    """The first step compiles, and is logged. The second is like most of a run, up to where the third begins."""
    build_parts = loop.build_parts

    def build_and_watch(*arguments):
        parts = build_parts(*arguments)
        findings.estimate_gib = estimate_memory(parts.plan).tensors
        run_step = parts.step.run

        def watched(step, *arguments):
            if step == 2:
                findings.graphs = counters["stats"]["unique_graphs"]
                gpu.start_counting()
            if step == 3:
                _record(gpu, findings)
                raise _SeenEnoughError
            return run_step(step, *arguments)

        parts.step.run = watched
        return parts

    loop.build_parts = build_and_watch


def _record(gpu, findings):
    findings.waits = dict(gpu.waits)
    findings.collectives = gpu.collectives
    findings.matmul_sizes = gpu.matmul_sizes
    findings.late_graphs = counters["stats"]["unique_graphs"] - findings.graphs
    findings.graph_breaks = list(counters["graph_break"])
    findings.peak_gib = gpu.memory.peak / GIB
    findings.peak_at = gpu.memory.peak_at
