"""The step: its fixed buffers, its mixed precision without FSDP, its one collective, and the profiler around it."""

import json

import pytest
import torch

from oellm.errors import UserError
from oellm.planning.choices import Machine, choose, for_any_ranks
from oellm.planning.degrees import REPLICATE
from tests.support.jobs import metrics
from tests.support.ranks import on_ranks, plan_for, train, work
from tests.training.cases import MOE, SHORT, assert_same_training, degrees, final_state

BF16 = {"training.mixed_precision_param": "bfloat16"}


def with_fsdp():
    from oellm.training import parts

    parts.uses_fsdp = lambda plan: True


@pytest.mark.parametrize(
    "settings", [{**BF16, "model.enable_weight_tying": True}, {**BF16, **MOE, "optimizer.name": "Muon"}]
)
def test_one_rank_has_the_numbers_of_fsdps_mixed_precision(tiny_job, settings):
    """To the last bit, with four micro-batches in a step."""
    settings = {**SHORT, **settings, "training.local_batch_size": 2}
    plain = train(tiny_job(settings, "plain"))
    sharded = train(tiny_job(settings, "sharded"), prepare=with_fsdp)
    assert_same_training(plain, sharded, tolerance=0)
    theirs = final_state(sharded)
    for name, tensor in final_state(plain).items():
        assert torch.equal(tensor, theirs[name]), name


def watch_steps(plan):
    """For each step: where its tensors lie, and the sizes of what it sums over the ranks."""
    from oellm.parallel import weights
    from oellm.training.step import Step

    weights.BUCKET_VALUES = 4096
    steps, reduced = [], []
    run, forward_backward, all_reduce = Step.run, Step.forward_backward, torch.distributed.all_reduce

    def watched_reduce(tensor, *arguments, **options):
        reduced.append(tensor.dtype)
        return all_reduce(tensor, *arguments, **options)

    def watched_backward(step):
        forward_backward(step)
        reduced.append("backward has ended")

    def watched_run(step, *arguments):
        reduced.clear()
        result = run(step, *arguments)
        parameters = list(step._optimizers.parameters.values())
        assert {(type(each), each.dtype) for each in parameters} == {(torch.nn.Parameter, torch.float32)}
        tensors = [step._micro_batch.inputs, step._micro_batch.labels, step._sums.vector]
        steps.append(([tensor.data_ptr() for tensor in tensors], list(reduced)))
        return result

    Step.run, Step.forward_backward, torch.distributed.all_reduce = watched_run, watched_backward, watched_reduce
    work(plan)
    return steps


def test_replicas_sum_flat_buffers_during_the_last_backward_pass_and_then_one_vector(tiny_job, one_process):
    settings = {**SHORT, **MOE}
    plan = plan_for(tiny_job({**settings, **degrees(replicate=2), "training.local_batch_size": 2}), ranks=2)
    first, *later = on_ranks(2, watch_steps, plan)[0]
    assert later == [first] * 3
    _, (first_event, *buckets, last_backward, sums) = first
    assert (first_event, last_backward, sums) == ("backward has ended", "backward has ended", torch.float64)
    assert len(buckets) > 2 and set(buckets) == {torch.float32}
    assert_same_training(plan.run.path, one_process(settings))


def test_replicas_resume_what_shards_saved_and_the_reverse(tiny_job, one_process):
    settings = {**SHORT, **MOE, "optimizer.name": "Muon", "lr_scheduler.lr_steps": 4}
    train(tiny_job({**settings, **degrees(replicate=1, shard=2)}), "--training.steps=1", ranks=2)
    train(tiny_job({**settings, **degrees(replicate=2, shard=1)}), "--training.steps=3", ranks=2)
    run = train(tiny_job({**settings, **degrees(replicate=1, shard=2)}), ranks=2)
    assert_same_training(run, one_process(settings))


def test_a_weight_without_a_gradient_keeps_none_and_a_frozen_one_is_cast():
    from oellm.parallel.weights import WholeWeights

    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ("used", "frozen", "unused")})
    model.frozen.requires_grad_(False)
    weights = WholeWeights(model, torch.bfloat16, replicas=1)
    with weights.accumulating():
        model.frozen(model.used(torch.ones(4, dtype=torch.bfloat16))).sum().backward()
        weights.after_backward()
    assert [layer.weight.grad is not None for layer in model.values()] == [True, False, False]
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("has_fixed_buffers", [False, True])
def test_the_gradients_take_no_memory_in_a_steps_first_forward_pass_unless_a_graph_needs_them(has_fixed_buffers):
    from oellm.parallel.weights import WholeWeights

    model = torch.nn.Linear(4, 4)
    weights = WholeWeights(model, torch.float32, replicas=1)
    weights.has_fixed_buffers = has_fixed_buffers
    for value in (1.0, 2.0):
        with weights.accumulating():
            assert (weights.gradients()[model.weight].untyped_storage().nbytes() > 0) == has_fixed_buffers
            model(torch.full((4,), value)).sum().backward()
            weights.after_backward()
        assert torch.equal(model.weight.grad, torch.full((4, 4), value))


def test_a_new_run_is_replicated_and_a_run_that_has_begun_stays_as_it_is(tiny_job):
    def replicas_on_two_ranks(job):
        return choose(plan_for(job, ranks=2), Machine()).degrees.replicas

    for replicas in (1, 2):
        job = tiny_job(SHORT, f"with-{replicas}")
        assert replicas_on_two_ranks(job) == 2
        train(job, "--training.steps=1", f"--{REPLICATE}={replicas}", ranks=2)
        assert replicas_on_two_ranks(job) == replicas


def test_the_config_of_a_run_that_chose_replicas_suits_any_number_of_ranks(tiny_job, tmp_path):
    plan = choose(plan_for(tiny_job(), ranks=2), Machine())
    assert plan.degrees.replicas == 2
    (tmp_path / "config.toml").write_text(for_any_ranks(plan).to_toml())
    for ranks in (1, 3):
        assert choose(plan_for(tmp_path / "config.toml", ranks=ranks), Machine()).degrees.replicas == ranks


def test_the_profiler_writes_a_trace_of_the_steps_that_the_job_names(tiny_job, one_process):
    profiling = {"profiling.enable_profiling": True, "profiling.save_traces_folder": "traces"}
    profiling |= {"profiling.profile_freq": 4, "profiling.profiler_warmup": 1, "profiling.profiler_active": 2}
    job = tiny_job({**SHORT, **profiling})
    train(job, "--training.steps=1")  # A resumed run counts the steps from the run's first.
    run = train(job)
    (trace,) = (run / "traces").rglob("*.json")
    assert trace == run / "traces/iteration_4/rank0_trace.json"
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert "aten::mm" in names and sum(name.startswith("ProfilerStep#") for name in names) == 2
    assert [line["loss"] for line in metrics(run)] == [line["loss"] for line in metrics(one_process(SHORT))]

    with pytest.raises(UserError, match=r"profile_freq must be at least .* = 3"):
        plan_for(tiny_job({**profiling, "profiling.profile_freq": 2}, "other"))
