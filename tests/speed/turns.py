"""The CPU time of a step of ours and of stock TorchTitan's. Both are running, and take turns of a few steps each."""

import ctypes
import multiprocessing
import statistics
import time
from typing import NamedTuple

from oellm.diagnostics.gpu_check import benchmark
from oellm.run.folder import RunFolder
from tests.support.jobs import metrics
from tests.support.ranks import Ranks, plan_for, work

WARM_UP_TURNS = 2


class Turns(NamedTuple):
    """The times are medians over the turns."""

    our_seconds: float
    stock_seconds: float
    ratio: float  # Of our time to stock's, in neighbouring turns.
    largest_loss_difference: float
    our_gib: float  # The resident peak.
    stock_gib: float


def _keep_freed_memory():
    """What `oellm train` asks of glibc: large tensors are not handed back to the kernel."""
    m_trim_threshold, m_mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(m_trim_threshold, -1)
    ctypes.CDLL(None).mallopt(m_mmap_max, 0)


def _clock_turns(owner, method_name, baton, steps_in_a_turn):
    """Let the method that begins a step wait for its turn. The list fills with the seconds of a step in each turn."""
    begin_step = getattr(owner, method_name)
    seconds = []
    steps = 0
    began = None

    def in_turn(*arguments):
        nonlocal steps, began
        if steps % steps_in_a_turn == 0:
            if began is not None:
                seconds.append((time.process_time() - began) / steps_in_a_turn)
            baton.send(None)
            baton.recv()
            began = time.process_time()
        steps += 1
        return begin_step(*arguments)

    setattr(owner, method_name, in_turn)
    return seconds


def _ours(plan, baton, steps_in_a_turn):
    from oellm.training.loop import Loop

    _keep_freed_memory()
    seconds = _clock_turns(Loop, "_train_step", baton, steps_in_a_turn)
    work(plan)
    baton.send(None)
    return seconds


def _stock(folder, flags, tuned_allocator, baton, steps_in_a_turn):
    from oellm.diagnostics.gpu_check import stock_torchtitan

    if tuned_allocator:
        _keep_freed_memory()
    seconds = _clock_turns(stock_torchtitan.Trainer, "train_step", baton, steps_in_a_turn)
    baton.recv()  # The other side goes first.
    stock_torchtitan.main(folder, flags)
    return seconds


def take_turns(scratch, job, ours, stock, steps_in_a_turn):
    """`ours` and `stock` are contenders, and `job` is their settings."""
    race = benchmark.Benchmark(benchmark.Case(job, stock.micro_batch, (stock,), (ours,), repeats=1), scratch)

    def settings(contender):
        return {
            "training.local_batch_size": contender.micro_batch,
            "activation_checkpoint.mode": contender.activation_checkpointing,
        }

    command = race._stock_command(RunFolder(scratch / "stock"), settings(stock), stock.compiled)
    stock_flags = command[command.index(str(scratch)) + 1 :]
    own_flags = [f"--{key}={value}" for key, value in settings(ours).items()]
    plan = plan_for(race._file, *own_flags, f"--compile.enable={ours.compiled}", f"--job.dump_folder={scratch}/ours")
    plan.run.path.mkdir()

    our_end, stock_end = multiprocessing.Pipe()
    with (
        Ranks(1, _ours, plan, our_end, steps_in_a_turn) as our_rank,
        Ranks(1, _stock, scratch, stock_flags, stock.tuned_allocator, stock_end, steps_in_a_turn) as stock_rank,
    ):
        our_end.close()  # So a side that fails does not leave the other waiting.
        stock_end.close()
        our_seconds, stock_seconds = (rank.results(1800)[0][WARM_UP_TURNS:] for rank in (our_rank, stock_rank))
    ratios = [own / theirs for own, theirs in zip(our_seconds, stock_seconds)]
    our_losses = {line["step"]: line["loss"] for line in metrics(plan.run.path)}
    difference = max(abs(line["loss"] - our_losses[line["step"]]) for line in metrics(scratch / "stock"))
    peaks = [metrics(run)[-1]["memory_gib"] for run in (plan.run.path, scratch / "stock")]
    return Turns(*map(statistics.median, (our_seconds, stock_seconds, ratios)), difference, *peaks)
