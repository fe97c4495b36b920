import json
import re
import shutil

import pytest
import torch

from oellm.config.load import load_job
from oellm.errors import UserError
from oellm.models import torch_free
from oellm.plugin_loading.model import build_model
from tests.support.commands import ROOT
from tests.support.jobs import losses
from tests.support.ranks import RankError, plan_for, train
from tests.test_sides import on_login_node
from tests.training.cases import allocations, degrees

EXAMPLE = ROOT / "examples/plugin.py"
USES_EXAMPLE = {"job.plugin": EXAMPLE, "optimizer.name": "plugin", "model.attn_mask_type": "block_causal"}
HEADER = "import torch\nfrom torch import nn\nfrom oellm.plugin import *\n"
SQUARED_RELU = """
TENSOR_PARALLEL = True

class SquaredReLU(nn.Module):
    tensor_parallel = {"up": "columns", "down": "rows"}

    def __init__(self, dim):
        super().__init__()
        self.up, self.down = nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu().square())

def build_model(model, job):
    for block in model.layers.values():
        block.feed_forward = SquaredReLU(model.shape.dim)
        block.attention.wq.requires_grad_(False)
    return model
"""


def with_source(folder, source):
    (folder / "mine.py").write_text(HEADER + source)
    return {"job.plugin": folder / "mine.py"}


def changing_model(statement):
    return f"def build_model(model, job):\n    {statement}\n    return model\n"


@pytest.mark.parametrize("split", [degrees(shard=2), degrees(pipeline=2)])
def test_the_example_learns_however_it_is_split(tiny_job, one_process, split):
    expected = losses(one_process(USES_EXAMPLE))
    assert expected[-1] < expected[0] - 0.5 and expected != losses(one_process())
    assert losses(train(tiny_job({**USES_EXAMPLE, **split}), ranks=2)) == pytest.approx(expected, abs=1e-4)


def test_the_example_keeps_documents_apart_and_its_key_sizes_it(tiny_job):
    plan = plan_for(tiny_job(USES_EXAMPLE), "--plugin.kernel-size", "3")
    assert plan.parameters == torch_free.describe(plan.shape).parameter_count + 2 * 3 * 32
    model, tokens = build_model(plan.job, plan.shape, plan.plugin), torch.randint(257, (1, 20))
    model.init_weights()
    packed = model(tokens, positions=torch.tensor([[*range(8), *range(12)]])).logits
    torch.testing.assert_close(packed[:, 8:], model(tokens[:, 8:]).logits)


def test_a_run_keeps_its_plug_in_and_resumes_exactly_with_dropout(tiny_job, tmp_path, one_process):
    settings = {**USES_EXAMPLE, "plugin.dropout": 0.5}
    unbroken = losses(one_process({**settings, "activation_checkpoint.mode": "none"}))
    assert unbroken != losses(one_process(USES_EXAMPLE))
    file = shutil.copyfile(EXAMPLE, tmp_path / "mine.py")
    job = tiny_job({**settings, "job.plugin": file})
    train(job, "--training.steps=3")
    file.write_text(EXAMPLE.read_text() + "# Edited.\n")
    run = train(job)
    assert losses(run) == unbroken
    assert {copy.read_text() for copy in run.glob("plugin/*/mine.py")} == {EXAMPLE.read_text(), file.read_text()}
    assert "plugin" in allocations(run)[1]["changed"]
    assert load_job(run / "config.toml").section("plugin") == {"dropout": 0.5, "kernel_size": 4}
    with pytest.raises(UserError, match=r"makes another model: .*taps is \[2, 32\] here and \[4, 32\]"):
        plan_for(job, "--plugin.kernel_size=2")


def test_a_layer_that_says_how_runs_tensor_parallel(tiny_job, tmp_path):
    settings = {**with_source(tmp_path, SQUARED_RELU), "training.steps": 3}
    expected = losses(train(tiny_job(settings, "alone")))
    assert losses(train(tiny_job({**settings, **degrees(tensor=2)}), ranks=2)) == pytest.approx(expected, abs=1e-4)


def test_the_plug_ins_of_the_manual(tiny_job, tmp_path):
    with_reports, source = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    run = train(tiny_job({**with_source(tmp_path, with_reports), "model.mlp_layer_types": ["sparse_mlp"]}, "reports"))
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["metrics"].keys() == {"l1", "active_share"}
    job = tiny_job({**with_source(tmp_path, source), "plugin.ratio": 3})
    assert plan_for(job).model.sizes["layers.1.feed_forward.w1.weight"] == (96, 32)
    first, *_, last = losses(train(job))
    assert last < first - 0.5


def test_a_login_node_passes_the_keys_on_and_says_so(tiny_job, tmp_path):
    shutil.copyfile(EXAMPLE, tmp_path / "mine.py")
    job = tiny_job({**USES_EXAMPLE, "job.plugin": "mine.py"})
    facts = json.loads(on_login_node("check", job, "--plugin.kernel_size=2", "--json", cwd=tmp_path).stdout)
    assert (facts["config"]["job"]["plugin"], facts["config"]["plugin"]) == (
        str(tmp_path / "mine.py"),
        {"kernel_size": "2"},
    )
    assert "checked only in the image" in facts["warnings"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"plugin.kernel": 3}, "plugin.kernel is not in the KEYS.*Did you mean plugin.kernel_size"),
        ({"plugin.kernel_size": 0}, "plugin.kernel_size must be at least 1"),
        ({"plugin.dropout": "some"}, "plugin.dropout must be a number"),
        ({"job.plugin": "/no/such.py"}, "job.plugin cannot be read"),
        ({"job.plugin": None}, "needs job.plugin"),
        ({"job.plugin": None, "plugin.dropout": 0.1}, "needs a file that declares it"),
        (degrees(tensor=2), "needs TENSOR_PARALLEL"),
    ],
)
def test_mistakes_in_the_job(tiny_job, settings, message):
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job({**USES_EXAMPLE, **settings}), ranks=None)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build_model(:", r"mine\.py.*SyntaxError.*line 4"),
        ("import no_such_package", r"mine\.py, line 4: ModuleNotFoundError"),
        ("def buildmodel(model, job): ...", "defines none of LAYERS, build_model and build_optimizer"),
        ("def build_model(model, job): ...", "must return a Decoder, not NoneType"),
        ("KEYS = {'a': 1}\n" + changing_model("pass"), "KEYS must be a list"),
        (changing_model("model.nothing"), r"mine\.py, line 5: AttributeError"),
        (changing_model("model.norm.gain = nn.Parameter(torch.ones(3))"), "norm.gain has no initial value"),
        (changing_model("model.norm.register_buffer('table', torch.ones(3))"), "norm has buffers.*init_buffers"),
        (changing_model("model.norm.gain = nn.Parameter(torch.ones(()))"), "norm.gain is a scalar"),
        (changing_model("model.extra = nn.Linear(2, 2)"), "extra.weight lies outside"),
        ("TENSOR_PARALLEL = True\n" + changing_model("model.layers['0'].x = nn.Linear(2, 2)"), "covers layers.0.x"),
    ],
)
def test_mistakes_in_the_file(tiny_job, tmp_path, source, message):
    split = degrees(pipeline=2) if "outside" in message else degrees(tensor=2) if "covers" in message else {}
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job({**with_source(tmp_path, source), **split}), ranks=None)


def test_an_optimiser_is_used_whole_or_the_user_is_told(tiny_job, tmp_path):
    settings = with_source(
        tmp_path, "def build_optimizer(groups, job): return torch.optim.SGD(groups[0]['params'][1:])"
    )
    assert plan_for(tiny_job(settings)).job["optimizer.name"] == "plugin"
    assert "is not used" in plan_for(tiny_job({**settings, "optimizer.name": "AdamW"})).warnings[0]
    with pytest.raises(RankError, match=r"leaves out tok_embeddings\.weight"):
        train(tiny_job(settings))
