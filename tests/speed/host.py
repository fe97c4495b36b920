"""The host's time for a step, against unmodified TorchTitan's, with a model so narrow that arithmetic costs nothing."""

from oellm.diagnostics import synthetic
from oellm.diagnostics.gpu_check.benchmark import OURS, STOCK, Contender
from tests.speed.measure import Result
from tests.speed.turns import take_turns

TARGET = 0.8
STEPS_IN_A_TURN = 10
NARROW = synthetic.settings(
    model={"dim": 16, "n_layers": 18, "n_heads": 2, "n_kv_heads": 2, "head_dim": 8, "hidden_dim": 32},
    training={"device": "cpu", "seq_len": 8, "steps": 12 * STEPS_IN_A_TURN},
    metrics={"log_freq": STEPS_IN_A_TURN},
) | {"model.vocab_size": 320}


def run(scratch):
    for micro_batches in (1, 4):
        job = {**NARROW, "training.global_batch_size": micro_batches}
        folder = scratch / str(micro_batches)
        turns = take_turns(folder, job, Contender(OURS, 1), Contender(STOCK, 1), STEPS_IN_A_TURN)
        yield Result(
            f"a step of {micro_batches} micro-batch(es)",
            f"{1000 * turns.our_seconds:.1f} ms ({turns.ratio:.2f}x)",
            f"{1000 * turns.stock_seconds:.1f} ms",
            f"{TARGET}x or less",
            turns.ratio <= TARGET,
        )
        gap = turns.largest_loss_difference
        yield Result("largest difference of a loss", f"{gap:.1g}", "", "0.0001", gap <= 1e-4)
