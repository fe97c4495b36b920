"""CUDA graphs, with a replayer for CPUs in place of CUDA's: a run has the plain path's numbers, whatever happens."""

import os
from functools import partial

import pytest
import torch

from oellm.config.load import load_job
from oellm.planning.choices import Machine, choose, for_device
from oellm.planning.graphs import check_graphs
from oellm.planning.plan import make_plan
from tests.support.commands import oellm
from tests.support.jobs import losses, metrics
from tests.support.ranks import train
from tests.training.cases import MOE, UNEVEN, assert_same_training, degrees, final_state

GRAPHS = {"training.cuda_graphs": True}
JOB = {**UNEVEN, "training.steps": 7, "training.global_batch_size": 8}
MASKED = {
    **JOB,
    "model.attn_mask_type": "block_causal",
    "model.layer_types": ["sliding_attention", "full_attention"],
    "model.sliding_window": 8,
}
PLUGIN = """
import torch
CUDA_GRAPHS = True
class Changed(torch.nn.RMSNorm):
    def __init__(self):
        super().__init__(32)
        self.calls = 0
        self.register_buffer("mean", torch.empty(1))
    def init_buffers(self):
        self.mean.zero_()
    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().mean(), 0.1)
        return super().forward({change})
def build_model(model, job):
    model.norm = Changed()
    return model
"""


def with_replayer(failing_rank=None):
    from oellm.planning import graphs
    from oellm.training import graph
    from tests.training import replayer

    def fail_half_way(work, device):
        work()
        raise torch.OutOfMemoryError("No room.\nDetails")

    graphs.DEVICES = ("cpu",)
    graph.capture = fail_half_way if os.environ["RANK"] == str(failing_rank) else replayer.capture


def replayed_steps(run):
    return [line["step"] for line in metrics(run) if line.get("cuda_graph")]


def log_of(run):
    return (run / "logs/rank-0.log").read_text()


def assert_identical(run, expected):
    assert losses(run) == losses(expected)
    theirs = final_state(expected)
    for name, tensor in final_state(run).items():
        assert torch.equal(tensor, theirs[name]), name


@pytest.mark.parametrize(
    "settings",
    [
        {**MASKED, "validation.data_source": "split", "validation.split_samples": 4, "validation.freq": 3},
        {
            **JOB,
            "training.local_batch_size": 8,
            "training.mixed_precision_param": "bfloat16",
            "model.enable_weight_tying": True,
            "activation_checkpoint.mode": "full",
        },
    ],
    ids=["masks, accumulation and validation", "bf16, tied and checkpointed"],
)
def test_a_replayed_run_is_the_plain_one_to_the_last_bit(tiny_job, one_process, settings):
    run = train(tiny_job({**settings, **GRAPHS}), prepare=with_replayer)
    assert replayed_steps(run) == [5, 6, 7], log_of(run)
    assert_identical(run, one_process(settings))


def test_replicas_replay_and_check_again_after_a_resume(tiny_job, one_process):
    job = tiny_job({**MASKED, **GRAPHS, **degrees(replicate=2), "lr_scheduler.lr_steps": 7})
    train(job, "--training.steps=1", ranks=2, prepare=with_replayer)
    run = train(job, ranks=2, prepare=with_replayer)
    assert replayed_steps(run) == [6, 7]
    assert_same_training(run, one_process(MASKED))


def test_if_one_rank_cannot_capture_all_go_on_plainly(tiny_job, one_process):
    job = tiny_job({**MASKED, **GRAPHS, **degrees(replicate=2)})
    run = train(job, ranks=2, prepare=partial(with_replayer, failing_rank=1))
    assert "without a CUDA graph: on rank 1, trying it failed with OutOfMemoryError: No room." in log_of(run)
    assert replayed_steps(run) == []
    assert_same_training(run, one_process(MASKED))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("torch.nn.functional.dropout(x, 0.1) + self.mean", None),
        ("x + 0.01 * (self.calls // 13)", "differs from the plain path in the loss"),  # It changes in step 4.
        ("x + (x - x.detach()) * self.calls", "differs from the plain path in the gradient of"),
        ("x + x.mean().item()", "The host waits for the device"),
    ],
)
def test_a_plugin_is_replayed_only_if_freezing_its_python_changes_nothing(tiny_job, tmp_path, change, reason):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN.format(change=change))
    settings = {**JOB, "training.steps": 5, "job.plugin": plugin}
    run = train(tiny_job({**settings, **GRAPHS}), prepare=with_replayer)
    assert (reason or "agreed with the plain path") in log_of(run)
    assert replayed_steps(run) == ([] if reason else [5])
    assert_identical(run, train(tiny_job(settings, "plain")))


def test_experts_that_wait_for_the_host_run_plainly(tiny_job):
    run = train(tiny_job({**JOB, **MOE, **GRAPHS, "training.steps": 5}), prepare=with_replayer)
    assert "goes on without a CUDA graph" in log_of(run) and replayed_steps(run) == []


def test_a_run_on_cpus_says_that_it_has_no_graph(tiny_job):
    run = train(tiny_job({**GRAPHS, "training.steps": 1}))
    assert "training.cuda_graphs has no effect: the job does not run on GPUs." in log_of(run)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, None),
        (degrees(shard=4), "FSDP"),
        (degrees(pipeline=2), "pipeline"),
        ({"job.plugin": "def build_model(model, job): return model"}, "CUDA_GRAPHS = True"),
    ],
)
def test_planning_names_what_keeps_a_job_from_a_graph(tiny_job, tmp_path, settings, reason):
    if "job.plugin" in settings:
        (tmp_path / "plugin.py").write_text(settings["job.plugin"])
        settings = {"job.plugin": tmp_path / "plugin.py"}
    job = for_device(load_job(tiny_job({**JOB, **GRAPHS, **settings})), on_gpus=True)
    warnings = check_graphs(choose(make_plan(job, 4), Machine(1, 80)))
    assert [reason in warning for warning in warnings] == ([True] if reason else [])


def test_check_warns_of_a_graph_that_will_not_be_used(tiny_job):
    job = tiny_job({**JOB, **GRAPHS, **degrees(shard=4)})
    assert "cuda_graphs has no effect: the job runs under FSDP" in oellm("check", job, "--cluster=juwels").stderr
