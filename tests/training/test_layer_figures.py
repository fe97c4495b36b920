"""The figures by layer are right, under every parallelism, and training does not notice them."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from oellm.data.loading.loader import Loader
from oellm.models import attention
from oellm.models.masks import block_mask, dense_mask
from oellm.plugin_loading.model import build_model
from oellm.training.watching import attention_logits, layer_figures
from oellm.training.watching.uncompiled import _WatchedAttention
from tests.support.jobs import losses, metrics
from tests.support.ranks import on_ranks, plan_for, train, work
from tests.training.cases import MOE, SHORT, degrees, final_state

SAMPLED = {**SHORT, "metrics.layer_freq": 2, "model.attn_mask_type": "block_causal"}
INTERLEAVED = {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B"}


def figures(run):
    return {
        (line["step"], figure, layer): value
        for line in metrics(run)
        for figure, by_layer in line.get("layers", {}).items()
        for layer, value in by_layer.items()
    }


def test_the_figures_are_those_of_plain_torch(tiny_job, monkeypatch):
    job = tiny_job({**SAMPLED, "training.steps": 1, "training.max_norm": 0.01})
    plan = plan_for(job)
    run = train(job)
    model = build_model(plan.job, plan.shape, None)
    model.init_weights(plan.job["debug.seed"])
    inputs, labels, positions = (torch.tensor(array).long() for array in Loader(plan.dataset, plan.timeline()).read(1))

    logits, activations, attend = [], [], attention.attend

    def attend_and_note(q, k, v, mask):
        scores = torch.einsum("qhd,khd->hqk", q[0], k[0].repeat_interleave(2, dim=1)) / 8**0.5
        logits.append(scores[mask[0].expand_as(scores)].max().item())
        return attend(q, k, v, mask)

    monkeypatch.setattr(attention, "attend", attend_and_note)
    for block in model.layers.values():
        block.register_forward_hook(lambda _, __, hidden: activations.append(hidden[0].square().mean().sqrt().item()))
    (model(inputs, labels, positions).loss / (labels >= 0).sum()).backward()

    expected = {(1, "activation", str(number)): value for number, value in enumerate(activations)}
    expected |= {(1, "attention_logit", str(number)): value for number, value in enumerate(logits)}
    updated = final_state(run)
    for layer, prefix in {"embedding": "tok", "0": "layers.0", "1": "layers.1", "head": ("norm", "output")}.items():
        weights = {name: weight for name, weight in model.named_parameters() if name.startswith(prefix)}
        old = torch.cat([weight.flatten() for weight in weights.values()])
        new = torch.cat([updated[name].flatten() for name in weights])
        expected[1, "gradient", layer] = torch.cat([each.grad.flatten() for each in weights.values()]).norm().item()
        expected[1, "update", layer] = ((new - old).norm() / old.norm()).item()
    assert figures(run) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("model", "split"),
    [
        ({}, {**degrees(tensor=2), "activation_checkpoint.mode": "full"}),
        ({}, degrees(pipeline=2)),
        ({"optimizer.name": "Muon"}, degrees(shard=2)),
        pytest.param({"model.n_layers": 4}, {**degrees(pipeline=2), **INTERLEAVED}, marks=pytest.mark.thorough),
        pytest.param({}, degrees(replicate=2), marks=pytest.mark.thorough),
        pytest.param(MOE, degrees(expert=2), marks=pytest.mark.thorough),
    ],
)
def test_every_parallelism_gives_the_same_figures(tiny_job, one_process, model, split):
    expected = figures(one_process({**SAMPLED, **model}))
    assert {step for step, _, _ in expected} == {1, 2, 4}
    assert figures(train(tiny_job({**SAMPLED, **model, **split}), ranks=2)) == pytest.approx(expected, rel=2e-3)


RESTLESS = """
import torch
from torch import nn

class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(32))
        self.initial_values = {"gain": 1.0}
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))
        self.plain_count = 0

    def init_buffers(self):
        self.calls.zero_()
        self.replaced.zero_()

    def forward(self, x, context):
        self.calls += 1
        self.replaced = self.replaced + 1
        self.plain_count += 1
        calls = self.calls + self.replaced + self.plain_count
        ones = torch.ones_like(x)[:, None]
        mixed = nn.functional.scaled_dot_product_attention(ones, ones, x[:, None], is_causal=True, scale=0.25)
        return mixed[:, 0] * self.gain * calls / 300 + 0 * torch.rand(())

def build_model(model, job):
    model.layers["1"].attention = Mixer()
    return model

class Noisy(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["lr"] *= torch.rand(()).item()
        super().step()

def build_optimizer(groups, job):
    return Noisy(groups)
"""


def test_a_plugin_is_measured_and_no_loss_changes(tiny_job, tmp_path):
    """Its layer counts its calls in three ways and draws random numbers, and its optimizer draws the next ones."""
    (tmp_path / "restless.py").write_text(RESTLESS)
    settings = {**SHORT, "job.plugin": tmp_path / "restless.py", "training.mixed_precision_param": "bfloat16"}
    watched = train(tiny_job({**settings, "metrics.layer_freq": 1}, "watched"))
    unwatched = train(tiny_job({**settings, "metrics.layer_freq": 0}, "unwatched"))
    assert losses(watched) == losses(unwatched) and not figures(unwatched)
    assert figures(watched)[3, "attention_logit", "1"] == 32 * 0.25
    assert figures(watched)[3, "update", "1"] > 0


def graphs_compiled(plan):
    work(plan)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_compiled_blocks_give_the_same_figures_and_are_not_compiled_again(tiny_job, one_process):
    compiled = {**SAMPLED, "compile.enable": True, "compile.backend": "eager", "compile.components": ["model"]}
    plan = plan_for(tiny_job(compiled))
    assert on_ranks(1, graphs_compiled, plan) == [1]
    assert figures(plan.run.path) == pytest.approx(figures(one_process(SAMPLED)), rel=1e-4)


def test_flex_attention_is_seen_with_its_mask(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # Its kernel for CPUs takes long to build.
    monkeypatch.setattr(attention, "_compiled_flex_attention", attention._compiled_flex_attention.__wrapped__)
    torch.manual_seed(0)
    q, k, v = torch.randn(1, 64, 4, 16), torch.randn(1, 64, 2, 16), torch.randn(1, 64, 2, 16)
    reach = torch.arange(64)[None] % 3
    monkeypatch.setattr(attention, "flex_attention", lambda q, *_, **__: q)
    logits = []
    with torch.no_grad():
        for mask in (block_mask(reach), dense_mask(reach), None):
            with _WatchedAttention(logits.append):
                attention.attend(q, k, v, mask)
    flex, dense, causal = logits
    assert flex == dense < causal


def test_a_long_sequence_needs_little_memory():
    q = torch.ones(1, 2, 32768, 4)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        assert attention_logits.largest_sdpa_logit(q, q, q, is_causal=True) == 2
    assert max(event.self_cpu_memory_usage for event in profiled.events()) <= 64 << 20  # All would take 8 GiB.


def test_the_sample_of_a_large_weight_has_all_its_rows_and_columns():
    places = layer_figures._sample(torch.arange(2048 * 1024).view(2048, 1024))
    assert len(places) <= layer_figures.MOST_VALUES_OF_A_WEIGHT
    assert len((places // 1024).unique()) == 2048 and len((places % 1024).unique()) == 1024
