"""A plug-in adds parameters to the weights that a run starts from."""

import pytest

from oellm.errors import UserError
from tests.support.commands import ROOT, oellm
from tests.support.jobs import losses, metrics
from tests.support.ranks import plan_for, train
from tests.training.cases import degrees
from tests.training.test_plugin import changing_model, with_source

LOAD_PATH = "checkpoint.initial_load_path"
MODEL_ONLY = "checkpoint.initial_load_model_only"
SCALED = """
class Scaled(MLP):
    options = {"start": Option(0.5)}
    reports = {"scale": Metric()}

    def __init__(self, shape, start):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(shape.dim, shape.hidden_dim, bias=False) for _ in range(2))
        self.w2 = nn.Linear(shape.hidden_dim, shape.dim, bias=False)
        self.scale = nn.Parameter(torch.empty(1))
        self.initial_values = {"scale": start}
        self.register_buffer("one", torch.empty(1))

    def init_buffers(self):
        self.one.fill_(1)

    def forward(self, x, context):
        context.report("scale", self.scale)
        return self.scale * self.one * self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))

LAYERS = {"scaled": Scaled}
"""


@pytest.mark.parametrize("is_exported", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_stored_weights_load_and_new_ones_start_anew(tiny_job, one_process, tmp_path, is_exported):
    start = {LOAD_PATH: one_process(), MODEL_ONLY: True, "training.steps": 2}
    if is_exported:
        start[LOAD_PATH] = tmp_path / "model"
        oellm("export", one_process(), "--output", tmp_path / "model")
    layers = {**with_source(tmp_path, SCALED), "model.mlp_layer_types": ["scaled"], "layer.scaled.start": 1.0}
    job = tiny_job({**start, **layers, **degrees(shard=2)})
    (listing,) = [warning for warning in plan_for(job, ranks=2).warnings if "adds parameters" in warning]
    assert "initial values: layers.{0-1}.feed_forward.scale. These are loaded: " in listing
    assert "layers.{0-1}.feed_forward.w1.weight" in listing and "tok_embeddings.weight" in listing

    run = train(job, ranks=2)
    assert metrics(run)[0]["metrics"]["scale"] == 1
    assert losses(run)[0] == pytest.approx(losses(train(tiny_job(start, "plain")))[0], abs=1e-5)
    assert plan_for(job, "--training.steps=3", ranks=2).origin.is_resume


def test_no_stored_weight_is_dropped_and_no_optimizer_state_is_invented(tiny_job, one_process, tmp_path):
    start = {LOAD_PATH: one_process(), MODEL_ONLY: True}
    replaces = with_source(tmp_path, changing_model("model.layers['0'].feed_forward = nn.Linear(32, 32)"))
    with pytest.raises(UserError, match=r"feed_forward\.w\d\.weight is absent here.* must keep the stored ones"):
        plan_for(tiny_job({**start, **replaces}))
    with pytest.raises(UserError, match=r"skip_weight is \[1\] here.*initial_load_model_only = true"):
        plan_for(tiny_job({**start, MODEL_ONLY: False, "job.plugin": ROOT / "examples/u_net.py", "training.steps": 9}))
