import functools
import itertools
import os
import platform

import pytest
import torch

from oellm.run.checkpoint_folder import newest_saved
from tests.support.commands import oellm
from tests.support.jobs import losses, metrics, status
from tests.support.ranks import RankError, train
from tests.training.cases import MOE, degrees, saved_steps


def spoil_gradients(factors):
    """Multiplies one gradient of the last rank at these steps, and checks that skipped steps change nothing."""
    from oellm.parallel.shards import local
    from oellm.training.step import Step

    update = Step.update

    def state(step):
        tensors = [value for entries in step._optimizers.state_by_parameter().values() for value in entries.values()]
        tensors += [tensor for part in step._model.parts for tensor in part.state_dict().values()]
        return [local(tensor).clone() for tensor in tensors]

    def spoiled(step, number, learning_rate, **more):
        if number not in factors:
            return update(step, number, learning_rate, **more)
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            local(step._optimizers.parameters["norm.weight"].grad).mul_(factors[number])
        before = state(step)
        result = update(step, number, learning_rate, **more)
        assert all(map(torch.equal, before, state(step))), "the update reached the weights or the optimizer state"
        return result

    Step.update = spoiled


def spoiling(factors):
    return functools.partial(spoil_gradients, factors)


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoint.async_mode": "async"},
        {**MOE, **degrees(pipeline=2), "model.moe_bias_rate": 0.1, "optimizer.name": "Muon"},
        {"optimizer.implementation": "foreach"},
    ],
)
def test_a_non_finite_gradient_on_one_rank_reaches_no_weight_and_no_checkpoint(tiny_job, tmp_path, settings):
    job = tiny_job({**settings, "checkpoint.interval": 2, "metrics.log_freq": 100})
    with pytest.raises(RankError, match="Training diverged at step 3"):
        train(job, ranks=2, prepare=spoiling({3: float("nan")}))
    assert saved_steps(tmp_path / "run") == [2]
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2]


def overflow_at_step_3():
    from oellm.optim.optimizers import Optimizers

    step = Optimizers.step
    numbers = itertools.count(1)

    def overflowing(self, learning_rate, **others):
        step(self, 1e39 if next(numbers) == 3 else learning_rate, **others)

    Optimizers.step = overflowing


def test_weights_that_the_optimizer_overflowed_are_not_saved(tiny_job, tmp_path):
    with pytest.raises(RankError, match="is not finite after step 3, so that step was not saved"):
        train(tiny_job({"checkpoint.interval": 1}), prepare=overflow_at_step_3)
    assert saved_steps(tmp_path / "run") == [1, 2]


def test_spikes_are_skipped_and_the_window_survives_a_restart(tiny_job):
    settings = {"training.steps": 10, "training.skip_spikes": True, "training.spike_window": 8}
    settings["training.spike_sigmas"] = 50
    faults = spoiling({7: 1e3, 9: float("inf")})
    unbroken = train(tiny_job(settings, "unbroken"), prepare=faults)
    assert [(line["step"], line["grad_norm"] is None) for line in metrics(unbroken) if line.get("skipped")] == [
        (7, False),
        (9, True),
    ]
    train(tiny_job(settings), "--training.steps=6")
    run = train(tiny_job(settings), prepare=faults)
    assert losses(run) == losses(unbroken)
    assert len(newest_saved(run / "checkpoint").progress.guard["recent"]) == 8


def test_skipping_does_not_hide_a_run_that_has_diverged(tiny_job):
    job = tiny_job({"training.steps": 20, "training.skip_spikes": True, "training.global_batch_size": 2})
    with pytest.raises(RankError, match=r"step 12.*11 steps in a row"):
        train(job, prepare=spoiling(dict.fromkeys(range(2, 21), float("nan"))))


FAILS_ON_RANK_1 = """
import os

def fail(module, arguments):
    if os.environ["RANK"] == "1":
        raise ValueError("the first cause")

def build_model(model, job):
    model.layers["1"].register_forward_pre_hook(fail)
    return model
"""


def test_a_failure_leaves_its_first_cause_with_the_rank_and_the_host(tiny_job, tmp_path):
    (tmp_path / "fails.py").write_text(FAILS_ON_RANK_1)
    result = oellm("train", tiny_job({"job.plugin": tmp_path / "fails.py"}), "--nproc=2", code=1)
    assert "ValueError: the first cause" in result.stderr and "Traceback" not in result.stderr
    state = status(tmp_path / "run")
    assert (state["state"], state["error"]["rank"], state["error"]["host"]) == ("failed", 1, platform.node())
    assert "the first cause" in state["error"]["message"]
    assert "fails.py" in (tmp_path / "run/logs/rank-1.log").read_text()


def running_out_of_memory():
    import torch

    from oellm.training.step import Step

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB free. More. More.")

    Step.forward_backward = fail


def test_running_out_of_memory_names_the_remedies(tiny_job):
    with pytest.raises(RankError, match=r"has 1 GiB free\. Lower training.local_batch_size, .* `oellm tune`"):
        train(tiny_job(), prepare=running_out_of_memory)


@pytest.mark.parametrize(("steps", "last"), [(3, 3), (30, 11)])
def test_a_run_without_gradients_fails(tiny_job, tmp_path, steps, last):
    hook = "model.norm.register_forward_hook(lambda module, inputs, output: 0 * output)"
    (tmp_path / "caps.py").write_text(f"def build_model(model, job):\n    {hook}\n    return model\n")
    with pytest.raises(RankError, match=rf"Every gradient was zero .* up to {last}, .* Check the plug-in"):
        train(tiny_job({"job.plugin": tmp_path / "caps.py", "training.steps": steps}))
    assert not saved_steps(tmp_path / "run")
