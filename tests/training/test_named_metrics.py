"""A layer's named metrics and losses have the values and the gradients of plain eager code, however the job runs."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.jobs import losses, metrics
from tests.support.ranks import train
from tests.training.cases import SHORT, assert_same_training, degrees

PLUGIN = """
from torch import nn
from oellm.plugin import MLP, Loss, Metric, Option

TENSOR_PARALLEL = True

class Gated(MLP):
    options = {"weight": Option(0.1)}

    def __init__(self, shape, weight):
        super().__init__()
        self.w1 = nn.Linear(shape.dim, shape.hidden_dim, bias=False)
        self.w2 = nn.Linear(shape.hidden_dim, shape.dim, bias=False)
        self.reports = {"gate": Metric(), "penalty": Loss(weight), "three": Metric(), "pair": Metric(size=2)}
        self.tensor_parallel = {"w1": "columns", "w2": "rows"}

    def forward(self, x, context):
        result = self.w2(self.w1(x).tanh())
        context.report("gate", (100 * result[..., 0]).sigmoid())
        context.report("penalty", (10 * result - 1).square().mean(dim=-1))
        context.report("three", result.new_tensor(3.0))
        context.report("pair", result[..., :2])
        return result

class Eager(Gated):
    compiles = False

LAYERS = {"gated": Gated, "eager": Eager}
"""
MODE = "activation_checkpoint.mode"
OPTION = "activation_checkpoint.selective_ac_option"
COMPILED = {"compile.enable": True, "compile.backend": "aot_eager"}


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin") / "gated.py"
    plugin.write_text(PLUGIN)
    layers = {"job.plugin": plugin, "model.mlp_layer_types": ["gated"], MODE: "none"}
    return {**SHORT, **layers, "training.local_batch_size": 8, "metrics.log_freq": 2}


def test_the_means_are_logged_by_name_and_by_block(one_process, gated):
    run = one_process(gated)
    lines = metrics(run)
    assert [set(line["metrics"]) for line in lines] == [{"gate", "penalty", "three"}] * 4
    assert [line["metrics"]["three"] for line in lines] == [3, 3, 3, 3]
    assert [line["step"] for line in lines if "metrics_by_layer" in line] == [1, 2, 4]
    by_block = lines[-1]["metrics_by_layer"]["gate"]
    assert by_block["0"] != by_block["1"]
    assert lines[-1]["metrics"]["gate"] == pytest.approx((by_block["0"] + by_block["1"]) / 2)

    events = EventAccumulator(str(run / "tb")).Reload()
    assert events.Scalars("layers/gate")[-1].value == pytest.approx(lines[-1]["metrics"]["gate"])
    assert events.Scalars("layers/gate/1")[-1].value == pytest.approx(by_block["1"])


def test_a_named_loss_is_minimized_and_is_no_part_of_the_logged_loss(one_process, gated):
    weighted, unweighted = one_process(gated), one_process({**gated, "layer.gated.weight": 0.0})
    assert losses(weighted)[0] == losses(unweighted)[0]
    assert metrics(weighted)[-1]["metrics"]["penalty"] < metrics(unweighted)[-1]["metrics"]["penalty"] - 0.01


CASES = {
    "accumulated, all checkpointed": ({MODE: "full", "training.local_batch_size": 2}, 1),
    "checkpointed by operation": ({MODE: "selective", OPTION: "op"}, 1),
    "compiled, every second checkpointed": ({**COMPILED, MODE: "selective"}, 1),
    "compiled around the layer": ({**COMPILED, MODE: "full", "model.mlp_layer_types": ["gated", "eager"]}, 1),
    "compiled by operation, FSDP": ({**COMPILED, MODE: "selective", OPTION: "op", "training.local_batch_size": 2}, 2),
    "compiled, tensor parallel": ({**COMPILED, MODE: "selective", **degrees(tensor=2)}, 2),
    "pipelined": ({MODE: "full", **degrees(pipeline=2), "training.local_batch_size": 4}, 2),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_those_of_plain_eager_code(tiny_job, one_process, gated, case):
    settings, ranks = CASES[case]
    run, expected = train(tiny_job({**gated, **settings}), ranks=ranks), one_process(gated)
    assert_same_training(run, expected)
    for name, by_block in metrics(expected)[-1]["metrics_by_layer"].items():
        assert metrics(run)[-1]["metrics_by_layer"][name] == pytest.approx(by_block, abs=1e-4)
