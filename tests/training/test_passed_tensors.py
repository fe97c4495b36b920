"""Tensors passed to later blocks, the step and the block's number, through the examples that use them."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from oellm.errors import UserError
from oellm.evaluation.sampling import Sampling, sample
from oellm.evaluation.standalone import open_model
from oellm.parallel.reporting import hand_reports_back, return_reports
from oellm.plugin_loading.model import build_model
from oellm.weights.stored import find_model
from tests.support.commands import ROOT
from tests.support.jobs import metrics
from tests.support.ranks import plan_for, train
from tests.training.cases import SHORT, assert_same_training, degrees
from tests.training.test_named_metrics import COMPILED, MODE, OPTION
from tests.training.test_plugin import with_source

EXAMPLE = ROOT / "examples/value_residual.py"
PLAIN = {**SHORT, "model.n_layers": 3, MODE: "none", "training.local_batch_size": 4}
VALUE_RESIDUAL = {**PLAIN, "job.plugin": EXAMPLE, "model.layer_types": ["value_residual"]}
U_NET = {**PLAIN, "job.plugin": ROOT / "examples/u_net.py", "plugin.ramp_steps": 8}


def built(job):
    plan = plan_for(job)
    model = build_model(plan.job, plan.shape, plan.plugin)
    model.init_weights()
    return model


def test_value_residuals_are_short_and_report_their_scalar(one_process):
    assert len(EXAMPLE.read_text().splitlines()) < 25
    first, *_, last = metrics(one_process(VALUE_RESIDUAL))
    assert first["metrics_by_layer"]["value_mix"] == {"1": 0.5, "2": 0.5}
    assert last["metrics"]["value_mix"] != 0.5


def test_value_residuals_have_the_values_and_gradients_of_their_formula(tiny_job):
    ours, plain = built(tiny_job(VALUE_RESIDUAL)), built(tiny_job(PLAIN))
    values = []
    for block in plain.layers.values():
        block.attention.wv.register_forward_hook(lambda _, x, v: values.append(v) or (v + values[0]) / 2)
    tokens = torch.randint(257, (2, 20))
    for model in (ours, plain):
        model(tokens, tokens).loss.backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad, parameter.grad, msg=name)


def test_value_residuals_sample_the_same_with_the_cache(tiny_job):
    model = built(tiny_job(VALUE_RESIDUAL)).eval()
    cached, uncached = (sample(model, [1, 2, 3], Sampling(12, 1.0), 257, [], cached) for cached in (True, False))
    assert model.can_use_cache and cached == uncached


thorough = pytest.mark.thorough
CASES = [
    (VALUE_RESIDUAL, {**COMPILED, MODE: "full"}, 1),
    (VALUE_RESIDUAL, {MODE: "selective", OPTION: "op", **degrees(shard=2)}, 2),
    (U_NET, {MODE: "full", **degrees(shard=2)}, 2),
    pytest.param(VALUE_RESIDUAL, {**COMPILED, MODE: "selective", OPTION: "op", **degrees(shard=2)}, 2, marks=thorough),
    pytest.param(VALUE_RESIDUAL, {"compile.enable": True, "compile.components": ["model"]}, 1, marks=thorough),
    pytest.param(VALUE_RESIDUAL, {MODE: "full", **degrees(replicate=2)}, 2, marks=thorough),
    pytest.param(U_NET, {**COMPILED, MODE: "full", **degrees(shard=2)}, 2, marks=thorough),
]


@pytest.mark.parametrize(("example", "settings", "ranks"), CASES)
def test_an_example_trains_the_same_however_it_runs(tiny_job, one_process, example, settings, ranks):
    run, expected = train(tiny_job({**example, **settings}), ranks=ranks), one_process(example)
    assert_same_training(run, expected)
    assert metrics(run)[-1]["metrics"] == pytest.approx(metrics(expected)[-1]["metrics"], abs=1e-5)


@pytest.mark.parametrize("split", [degrees(pipeline=2), degrees(tensor=2)])
def test_a_split_that_cannot_pass_tensors_is_refused(tiny_job, split):
    with pytest.raises(UserError, match=r'Block 1 receives "values" from block 0, which needs parallelism\.\w+ = 1'):
        plan_for(tiny_job({**VALUE_RESIDUAL, **split}), ranks=2)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [('{"values": 1}', "layers.1.attention receives .* no earlier block"), ('["values"]', "must be a table")],
)
def test_mistakes_in_receives(tiny_job, tmp_path, wrong, message):
    source = EXAMPLE.read_text().replace('{"values": 0}', wrong)
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job({**VALUE_RESIDUAL, **with_source(tmp_path, source)}))


COUNTS = """
class Counts(Attention):
    reports = {"step": Metric(), "block": Metric()}

    def __init__(self, shape, block_number):
        super().__init__(shape)
        self.receives = {"output": block_number - 1} if block_number else {}

    def on_output(self, attended, x, context):
        context.report("step", context.step)
        context.report("block", context.block_number)
        context.send("output", attended)
        if "output" in context.received:
            attended = attended + context.receive("output")
        return attended * context.step

LAYERS = {"counts": Counts}
"""


def test_neither_a_step_nor_a_block_is_compiled_by_itself(tiny_job, tmp_path):
    model = built(tiny_job({**with_source(tmp_path, COUNTS), "model.layer_types": ["counts"], "model.n_layers": 6}))
    compiler = CompileCounter()
    return_reports(model)
    for number, block in model.layers.items():
        model.layers[number] = torch.compile(block, backend=compiler, fullgraph=True)
    hand_reports_back(model)
    for step in (1, 2, 3):
        model.step.fill_(step)
        reported = model(torch.zeros(1, 1, dtype=torch.int64)).reported
        assert [(int(each["step"][0]), int(each["block"][0])) for each in reported.values()] == [
            (step, number) for number in range(6)
        ]
    assert compiler.frame_count == 3  # The first block, the last, and all between.


def test_the_step_is_right_on_resume_in_validation_and_in_a_checkpoint(tiny_job, tmp_path):
    records = "if not self.training: open(__file__ + '.steps', 'a').write(f'{int(context.step)} ')\n        return att"
    settings = {**with_source(tmp_path, COUNTS.replace("return att", records)), "model.layer_types": ["counts"]}
    settings["metrics.layer_freq"] = 0  # Figures by layer would add a pass in evaluation mode.
    job = tiny_job({**settings, "validation.data_source": "split", "validation.split_samples": 4})
    train(job, "--training.steps=2")
    run = train(job, "--training.steps=4")
    assert [line["metrics"]["step"] for line in metrics(run) if "loss" in line] == [1, 2, 3, 4]
    assert set((tmp_path / "mine.py.steps").read_text().split()) == {"2", "4"}
    assert open_model(find_model(str(run), step=2), 8, torch.device("cpu"), "float32").step == 2
