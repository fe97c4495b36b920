"""The CPU time of a step of the 10M model, in turns with that of compiled TorchTitan."""

from oellm.diagnostics.gpu_check.benchmark import ON_CPU, OURS, STOCK, Contender
from tests.speed.measure import Result
from tests.speed.turns import take_turns

TARGET = 1.15
JOB = {**ON_CPU.job, "training.steps": 8}


def run(scratch):
    speeds = []
    for size in (2, 4, 8):
        turns = take_turns(scratch / str(size), JOB, Contender(OURS, 8, compiled=False), Contender(STOCK, size), 1)
        speeds.append(1 / turns.ratio)
        yield Result(
            f"against micro-batches of {size}",
            f"{turns.our_seconds:.2f} s ({speeds[-1]:.2f}x the speed)",
            f"{turns.stock_seconds:.2f} s, with losses within {turns.largest_loss_difference:.1g}",
        )
    yield Result("speed over the fastest of them", f"{min(speeds):.2f}x", "", f"{TARGET}x", min(speeds) >= TARGET)
