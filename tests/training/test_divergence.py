"""Real runs that diverge: they stop, say where, keep a way back, and the printed commands take it."""

import json
import shlex
import statistics

import numpy as np
import pytest

from oellm.data.loading.loader import Loader
from oellm.errors import UserError
from oellm.run.checkpoint_folder import newest_saved
from tests.support.commands import oellm
from tests.support.jobs import losses, metrics, status
from tests.support.ranks import RankError, plan_for, train
from tests.training.cases import degrees, saved_steps

SMALL = {"training.global_batch_size": 4, "training.local_batch_size": 4, "metrics.log_freq": 10}
SMALL |= {"metrics.enable_tensorboard": False}
# The learning rate rises all the time, and block 1 gets the most of it.
RISING = {
    **SMALL,
    "model.n_layers": 3,
    "model.qk_norm": False,
    "training.steps": 400,
    "optimizer.lr": 0.6,
    "optimizer.groups": [{"match": "layers.1.*", "lr_factor": 10}],
    "lr_scheduler.warm_steps": 400,
    "lr_scheduler.warm_type": "cosine",
    "lr_scheduler.lr_min_absolute": 2e-3,
    "training.divergence_patience": 40,
    "metrics.layer_freq": 20,
    "checkpoint.interval": 25,
    "checkpoint.keep_latest_k": 1,
}


def printed_commands(message):
    """The arguments of `data inspect`, and of the two rollbacks."""
    return [shlex.split(line)[1:] for line in str(message).splitlines() if line.startswith("  oellm ")]


def train_as_printed(command, **options):
    verb, processes, job, *flags = command
    assert verb == "train"
    return train(job, *flags, ranks=int(processes.removeprefix("--nproc=")), **options)


def test_a_rising_learning_rate_is_stopped_and_the_printed_command_reaches_a_good_loss(tiny_job, tmp_path):
    run = tmp_path / "run"
    message = oellm("train", tiny_job(RISING), code=1).stderr
    divergence = status(run)["error"]["divergence"]
    assert status(run)["state"] == "failed" and len(losses(run)) == divergence["step"] < 400
    assert divergence["first_layer"]["block"] == "1" and "Block 1 went first" in message
    assert metrics(run)[-1]["spike"]
    assert divergence["onset"] - 27 < divergence["checkpoint"] < divergence["onset"]
    assert saved_steps(run) == [divergence["checkpoint"], (divergence["step"] - 1) // 25 * 25]
    shown = oellm("status", run, code=None).stdout
    assert "failed" in shown and "left" not in shown and divergence["commands"][0] in shown

    _, lower, _ = printed_commands(message)
    oellm(*lower)
    branch = tmp_path / "run-lower-lr"
    assert status(branch)["state"] == "finished" and metrics(branch)[0]["step"] == divergence["checkpoint"] + 1
    assert statistics.mean(losses(branch)[-20:]) < divergence["best_loss"]


def ruin_at_step_100():
    """The update of step 100 turns the head around, and no later one changes anything."""
    from oellm.optim.optimizers import Optimizers
    from oellm.training.step import Step

    run = Step.run

    def ruining(self, step, *arguments):
        if step >= 100:
            Optimizers.step = lambda *_, **__: None
        result = run(self, step, *arguments)
        if step == 100:
            self._optimizers.parameters["output.weight"].data.neg_()
        return result

    Step.run = ruining


@pytest.mark.parametrize("saving", [{}, pytest.param({"checkpoint.async_mode": "async"}, marks=pytest.mark.thorough)])
def test_the_last_sound_checkpoint_outlasts_saves_and_allocations(tiny_job, tmp_path, saving):
    settings = {"training.steps": 200, "training.divergence_patience": 30, "lr_scheduler.warm_steps": 5}
    job = tiny_job({**SMALL, **settings, **saving, "checkpoint.interval": 10, "checkpoint.keep_latest_k": 1})
    run = train(job, "--training.steps=120", "--training.stop_on_divergence=false", prepare=ruin_at_step_100)
    assert saved_steps(run) == [90, 120]  # Step 100 had a sound loss, but not sound weights.
    with pytest.raises(RankError, match=r"(?s)rise at step 101 .* for 30 steps.* at step 139.*rolls back to step 90"):
        train(job, "--training.stop_on_divergence", prepare=ruin_at_step_100)
    assert saved_steps(run) == [90, 120, 130]


def test_a_run_that_ends_far_above_its_best_is_not_finished_and_can_start_again(tiny_job, tmp_path):
    with pytest.raises(RankError, match=r"(?s)ends far above its best.*No checkpoint lies before it") as failure:
        train(tiny_job({**SMALL, "training.steps": 110}), prepare=ruin_at_step_100)
    assert not saved_steps(tmp_path / "run")
    for command in printed_commands(failure.value)[1:]:
        plan = plan_for(*command[2:])
        assert plan.origin.is_fresh and plan.run.path != tmp_path / "run"
    assert plan.job["data.skip_batches"] == [81, 110]


def test_a_harder_mix_is_no_divergence(tiny_job, tokens, other_tokens):
    sources = [
        {"name": "sums", "path": str(other_tokens), "weight": 1},
        {"name": "words", "path": str(tokens), "weight": 0},
    ]
    mix = {
        "data.chunks_dir": None,
        "data.sources": sources,
        "data.mix": [{"step": 90, "weights": {"words": 1, "sums": 0}}],
    }
    run = train(tiny_job({**SMALL, **mix, "training.steps": 115, "training.divergence_patience": 4}))
    assert min(losses(run)[89:104]) > max(losses(run)[70:89]) + 1


FAULTY = """
from oellm.plugin import MLP

TENSOR_PARALLEL = True

class Faulty(MLP):
    def forward(self, x, context):
        zero_in_step_4 = (context.step != 4).float()
        return {expression}

def build_model(model, job):
    model.layers["{block}"].feed_forward = Faulty()
    model.layers["{block}"].tensor_parallel["feed_forward"] = "own_tokens"
    return model
"""
FORWARD = "x / zero_in_step_4", "the output of layers.{}.feed_forward, in the forward pass"
BACKWARD = "(x * x * zero_in_step_4 + zero_in_step_4).sqrt()", "the gradient of the input of layers.{}.feed_forward, in"
RECOMPUTED = {"activation_checkpoint.mode": "full", "compile.enable": True, "compile.backend": "eager"}


@pytest.mark.parametrize(
    ("fault", "block", "split"),
    [
        (FORWARD, 1, {}),
        (BACKWARD, 1, degrees(pipeline=2)),
        pytest.param(FORWARD, 0, degrees(pipeline=2), marks=pytest.mark.thorough),
        pytest.param(BACKWARD, 0, {**degrees(tensor=2), **RECOMPUTED}, marks=pytest.mark.thorough),
        pytest.param(FORWARD, 1, {**degrees(shard=2), **RECOMPUTED}, marks=pytest.mark.thorough),
    ],
)
def test_a_non_finite_value_is_traced_to_its_first_tensor(tiny_job, tmp_path, fault, block, split):
    expression, tensor = fault
    (tmp_path / "faulty.py").write_text(FAULTY.format(expression=expression, block=block))
    settings = {**split, "job.plugin": tmp_path / "faulty.py", "metrics.log_freq": 100, "checkpoint.interval": 100}
    with pytest.raises(RankError, match=f"(?s)at step 4.*not finite is {tensor.format(block)}") as failure:
        train(tiny_job(settings), ranks=2 if split else 1)
    assert printed_commands(failure.value)[0] == ["data", "inspect", str(tmp_path / "run"), "--step", "4"]


def overflow_a_weight():
    from oellm.training.step import Step

    run = Step.run

    def overflowing(self, step, *arguments):
        if step == 6:
            self._optimizers.parameters["layers.1.attention.wk.weight"].data[0, 0] = float("inf")
        return run(self, step, *arguments)

    Step.run = overflowing


def test_a_weight_is_named_and_a_branch_rolls_back_past_the_batches(tiny_job, one_process):
    """The run began from another's weights, with keys that its rollback must not apply again."""
    start = {"checkpoint.initial_load_path": one_process(), "checkpoint.initial_step": 1, "data.seed": 1}
    job = tiny_job({**start, "training.steps": 8, "checkpoint.interval": 3})
    with pytest.raises(RankError, match=r"not finite is the weight layers.1.attention.wk.weight") as failure:
        train(job, prepare=overflow_a_weight)
    skipping = train_as_printed(printed_commands(failure.value)[2])
    assert [line["step"] for line in metrics(skipping)] == [4, 5, 6, 7, 8]
    assert newest_saved(skipping / "checkpoint").cursor.rows == plan_for(job).timeline().cursor_after(8 + 3).rows


def batches(plan, first, count):
    return Loader(plan.dataset, plan.timeline()).read(first, count).inputs


def test_skipped_batches_are_left_out_also_after_a_resume_and_in_a_replay(tiny_job):
    plain = plan_for(tiny_job(name="plain"))
    job = tiny_job({"data.skip_batches": [2, 4, 5, 5]})
    expected = np.concatenate([batches(plain, 1, 1), batches(plain, 5, 3), batches(plain, 9, 2)])
    assert np.array_equal(batches(plan_for(job), 1, 6), expected)

    run = train(job, "--training.steps=3")
    assert np.array_equal(batches(plan_for(job), 4, 3), expected[36:])
    with pytest.raises(UserError, match=r"data.skip_batches begins at step 3, and the run is past it"):
        plan_for(job, "--data.skip_batches=3,4")
    train(job)
    assert json.loads(oellm("reproduce", run, "--from-step=3", "--json").stdout)["identical"]


@pytest.mark.parametrize("numbers", ["5", "5,4", "0,3"])
def test_a_malformed_range_is_refused(tiny_job, numbers):
    with pytest.raises(UserError, match="first and its last step"):
        plan_for(tiny_job(), f"--data.skip_batches={numbers}")
