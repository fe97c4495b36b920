"""However a job is split, it has the losses and the gradient norms of one process."""

import pytest

from tests.support.jobs import metrics
from tests.support.ranks import train

# Best fit pads its rows, so ranks and micro-batches hold unequal numbers of valid tokens.
UNEVEN = {"data.packing": "best_fit", "data.mask_eot_loss": True}


def assert_same_training(run, expected):
    for key in ("loss", "grad_norm", "valid_tokens"):
        assert [line[key] for line in metrics(run)] == pytest.approx(
            [line[key] for line in metrics(expected)], abs=1e-4, rel=0
        ), key


@pytest.mark.parametrize("tied", [False, True])
def test_two_ranks(tiny_job, one_process, tied):
    settings = {**UNEVEN, "model.enable_weight_tying": tied}
    assert_same_training(train(tiny_job(settings), ranks=2), one_process(settings))


@pytest.mark.parametrize("rows", [1, 3, 12])
def test_any_split_into_micro_batches(tiny_job, one_process, rows):
    settings = {**UNEVEN, "model.enable_weight_tying": False}
    assert len({line["valid_tokens"] for line in metrics(one_process(settings))}) > 1
    assert_same_training(train(tiny_job(settings), f"--training.local_batch_size={rows}"), one_process(settings))
