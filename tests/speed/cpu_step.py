"""The CPU time of a step of the 10M model, in turns with unmodified TorchTitan's."""

from oellm.diagnostics.gpu_check.benchmark import ON_CPU, OURS, STOCK, Contender
from tests.speed.measure import Result
from tests.speed.turns import take_turns

TARGET = 1.15
JOB = {**ON_CPU.job, "training.steps": 7}
AT_ITS_DEFAULTS = Contender(STOCK, 8, "selective", compiled=False, tuned_allocator=False)


def run(scratch):
    speeds = []
    for number, stock in enumerate([*(Contender(STOCK, size) for size in (2, 4, 8)), AT_ITS_DEFAULTS]):
        turns = take_turns(scratch / str(number), JOB, Contender(OURS, 8, compiled=False), stock, steps_in_a_turn=1)
        speeds.append(1 / turns.ratio)
        gap = turns.largest_loss_difference
        yield Result(
            f"against {stock}",
            f"{turns.our_seconds:.2f} s ({speeds[-1]:.2f}x the speed) in {turns.our_gib:.2f} GiB",
            f"{turns.stock_seconds:.2f} s in {turns.stock_gib:.2f} GiB, losses within {gap:.1g}",
        )
    yield Result("speed over the fastest of them", f"{min(speeds):.2f}x", "", f"{TARGET}x", min(speeds) >= TARGET)
