"""Layers that a plug-in registers by name, with their options."""

import json

import pytest
import torch

from oellm.errors import UserError
from oellm.models.description import Role
from oellm.plugin_loading.model import build_model
from tests.support.commands import ROOT, oellm_json
from tests.support.jobs import losses
from tests.support.ranks import plan_for, train
from tests.test_sides import on_login_node
from tests.training.cases import degrees
from tests.training.test_plugin import with_source

EXAMPLE = ROOT / "examples/token_shift.py"
HYBRID = {
    "job.plugin": EXAMPLE,
    "model.layer_types": ["token_shift", "full_attention"],
    "model.attn_mask_type": "block_causal",
}


def test_a_hybrid_has_each_layer_where_the_job_says_and_keeps_documents_apart(tiny_job):
    plan = plan_for(tiny_job(HYBRID), "--layer.token_shift.reach=2")
    assert plan.job["layer.token_shift.reach"] == 2
    assert plan.model.parameters["layers.0.attention.wo.weight"].role is Role.BRANCH_OUTPUT
    assert "layers.0.attention.wq.weight" not in plan.model.parameters
    assert "layers.1.attention.wq.weight" in plan.model.parameters
    model = build_model(plan.job, plan.shape, plan.plugin)
    model.init_weights()
    assert model.layers["0"].attention.reach == 2
    tokens = torch.randint(257, (1, 20))
    packed = model(tokens, positions=torch.tensor([[*range(8), *range(12)]])).logits
    torch.testing.assert_close(packed[:, 8:], model(tokens[:, 8:]).logits)


def test_a_hybrid_resumes_with_its_option_and_can_be_sampled(tiny_job, one_process):
    unbroken = losses(one_process({**HYBRID, "layer.token_shift.reach": 1}))
    assert unbroken != losses(one_process(HYBRID))
    job = tiny_job({**HYBRID, **degrees(shard=2)})
    train(job, "--training.steps=3", "--layer.token_shift.reach=1", ranks=2)
    with pytest.raises(UserError, match=r"layer\.token_shift\.reach"):
        plan_for(job, "--layer.token_shift.reach=2", ranks=2)
    run = train(job, ranks=2)
    assert losses(run) == pytest.approx(unbroken, abs=1e-4)
    assert oellm_json("generate", run, "--prompt=the model", "--max-tokens=4")["samples"]


def test_dense_and_sparse_blocks_mix(tiny_job, one_process):
    mixed = {"model.moe_enabled": True, "model.moe_inter_dim": 16, "model.mlp_layer_types": ["dense", "sparse"]}
    names = plan_for(tiny_job(mixed)).model.parameters
    assert {"layers.0.feed_forward.w1.weight", "layers.1.moe.experts.w1"} <= names.keys()
    split = train(tiny_job({**mixed, **degrees(tensor=2)}), ranks=2)
    assert losses(split) == pytest.approx(losses(one_process(mixed)), abs=1e-4)


def test_a_login_node_passes_the_options_on(tiny_job):
    facts = json.loads(on_login_node("check", tiny_job({**HYBRID, "layer.token_shift.reach": 2}), "--json").stdout)
    assert facts["config"]["layer"] == {"token_shift": {"reach": 2}}
    assert "checked only in the image" in facts["warnings"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"job.plugin": None}, 'may hold full_attention, sliding_attention, .*not "token_shift"'),
        ({"model.layer_types": ["token_shif"]}, "Did you mean token_shift"),
        ({"model.mlp_layer_types": ["token_shift"]}, 'may hold dense, sparse, not "token_shift"'),
        ({"model.layer_types": None}, r'no block has one of its layers. Set model.layer_types = \["token_shift"\]'),
        ({"model.layer_types": ["full_attention"] * 2 + ["token_shift"]}, "none of the 2 block"),
        ({"layer.token_shift.reach": 0}, "reach must be at least 1"),
        ({"layer.token_shift.rech": 2}, "not an option of any layer.*Did you mean layer.token_shift.reach"),
        ({"job.plugin": None, "model.layer_types": None, "layer.x.y": 1}, "not an option of any layer"),
        (degrees(tensor=2), "needs TENSOR_PARALLEL"),
    ],
)
def test_mistakes_in_the_job(tiny_job, settings, message):
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job({**HYBRID, **settings}), ranks=None)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("LAYERS = [TokenShift]", "LAYERS must be a table"),
        ("LAYERS['plain'] = nn.Linear", "must be a subclass of TokenMixer or of MLP"),
        ("LAYERS['dense'] = TokenShift", "must be a new name"),
        ("TokenShift.options = {'reach': 3}", r"must be Option\(default\)"),
        ("TokenShift.reports = ['shift_gate']", "must be a table such as"),
        ("TokenShift.reports = {'a/b': Metric()}", "only letters, digits"),
        (
            "def build_model(m, job):\n m.layers['0'].reports = {'shift_gate': Loss()}\n return m",
            "with two weights",
        ),
        ("TokenShift.roles = {'wo.weight': 'matrx'}", '"matrx", which is not one of'),
        ("def build_model(model, job): model.layers['1'] = Block(model.shape)", "does not know which layers"),
    ],
)
def test_mistakes_in_the_file(tiny_job, tmp_path, addition, message):
    source = EXAMPLE.read_text().replace("from __future__ import annotations", "") + addition
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job({**HYBRID, **with_source(tmp_path, source)}))
