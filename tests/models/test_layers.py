"""What Transformers has no twin of, against its formula or against TorchTitan's layer."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import silu

from oellm.models import attention
from oellm.models.context import Context
from oellm.models.masks import block_mask, dense_mask
from tests.models.small import EXPERTS, small

PACKED = torch.tensor([[*range(7), *range(130), *range(1), *range(22)], [*range(100), *range(60)]])
MODELS = {
    "qwen3": ("qwen3_custom", "0.6B", {}),
    "moe": ("qwen3_custom", "30BA3B", EXPERTS),
    "gpt_plus": ("gpt_plus", "1B", {"attn_gate_type": "scalar"}),
    "windows": ("qwen3_custom", "0.6B", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}),
}


def context_for(moe):
    return Context(None, None, None, torch.ones(2, 30, dtype=torch.bool), declared=moe.reports)


def attention_by_formula(layer, shape, x):
    """One sequence, head by head and position by position."""
    size, results = shape.head_dim, []
    q, k, v = (w(x).unflatten(-1, (-1, size)) for w in (layer.wq, layer.wk, layer.wv))
    angles = torch.arange(len(x))[:, None] / shape.rope_theta ** (torch.arange(0, size, 2) / size)
    turn = torch.polar(torch.ones_like(angles), angles)[:, None]
    q, k = (torch.view_as_real(torch.view_as_complex(t.unflatten(-1, (-1, 2))) * turn).flatten(-2) for t in (q, k))
    for position in range(len(x)):
        for head in range(shape.n_heads):
            group = head // (shape.n_heads // shape.n_kv_heads)
            query, keys = q[position, head], k[: position + 1, group]
            if shape.qk_norm_type == "RMSNorm":
                query, keys = layer.q_norm(query), layer.k_norm(keys)
            if norm := layer.qk_norm:
                scale = (norm.scale_alpha[head] + norm.scale_beta[head] * math.log(position + 2)) * math.sqrt(size)
                query = norm.gamma_q[head] * query / query.norm() * scale
                keys = norm.gamma_k[group] * keys / keys.norm(dim=1, keepdim=True)
            results.append((keys @ query / math.sqrt(size)).softmax(dim=0) @ v[: position + 1, group])
    attended = torch.cat(results).view(len(x), -1)
    if gate := layer.attn_gate:
        opening = gate.project(gate.narrow(x if shape.attn_gate_input == "x" else v.flatten(1)))
        opening = torch.sigmoid(opening) if shape.attn_gate_activation == "sigmoid" else torch.tanh(opening) ** 2
        attended = attended * (opening.repeat_interleave(size, 1) if shape.attn_gate_type == "scalar" else opening)
    return layer.wo(attended)


@pytest.mark.parametrize(
    "switches",
    [
        {"qk_norm_type": "QKNormPlus"},
        {"qk_norm_type": "RMSNorm", "attn_gate_type": "scalar", "attn_gate_activation": "tanh_sq"},
        {"qk_norm_type": "None", "attn_gate_type": "elementwise_dense", "attn_gate_bias": False},
        {"attn_gate_type": "elementwise_lowrank", "attn_gate_input": "xv", "attn_gate_lowrank_dim": 3},
    ],
)
def test_the_attention_of_gpt_plus(switches):
    model = small("gpt_plus", "1B", length=9, rope_scaling_factor=1.0, **switches)
    layer, x = model.layers["0"].attention, torch.randn(9, 32)
    context = Context(torch.arange(9)[None], model.rope[None], None, None)
    torch.testing.assert_close(layer(x[None], context)[0], attention_by_formula(layer, model.shape, x))


@pytest.mark.parametrize("layers", [2, 3, 4])
@pytest.mark.parametrize("activation", ["swiglu", "silu"])
def test_deeper_mlps(layers, activation):
    model = small("gpt_plus", "1B", mlp_layers=layers, mlp_activation=activation)
    mlp, x = model.layers["0"].feed_forward, torch.randn(5, 32)
    hidden, stages = x, [mlp, *mlp.inner]
    for stage in stages:
        hidden = silu(stage.w1(hidden)) * (stage.w3(hidden) if activation == "swiglu" else 1)
    assert len(stages) == layers - 1
    torch.testing.assert_close(mlp(x), mlp.w2(hidden))


def test_experts_on_a_dense_flavor_are_torchtitans_default_ones(monkeypatch):
    import oellm.parallel.titan  # noqa: F401  It comes before torchtitan.

    # isort: split
    from torchtitan.models.moe import MoE, MoEArgs

    histc = torch.histc
    monkeypatch.setattr(torch, "histc", lambda x, **limits: histc(x.float(), **limits).long())
    model = small("qwen3_custom", "0.6B", moe_enabled=True, moe_inter_dim=16, moe_bias_rate=0.1)
    ours, theirs, x = model.layers["0"].moe, MoE(MoEArgs(use_grouped_mm=False), 32, 16), torch.randn(2, 30, 32)
    ours.expert_bias.normal_(std=0.2)
    theirs.load_state_dict(ours.state_dict())
    context = context_for(ours)
    torch.testing.assert_close(ours(x, context), theirs(x))
    assert context.reported["expert_load"][:-1].tolist() == theirs.tokens_per_expert.tolist()


def test_the_grouped_matmul_is_the_loop_in_bf16():
    moe, results = small("qwen3_custom", "30BA3B", **EXPERTS).layers["0"].moe, []
    x = torch.randn(2, 30, 32, requires_grad=True)
    for moe.experts.use_grouped_mm in (True, False):
        mixed = moe(x, context_for(moe))
        results.append([mixed.detach(), *torch.autograd.grad(mixed.square().sum(), [x, *moe.parameters()])])
    errors = [((grouped - looped).norm() / looped.norm()).item() for grouped, looped in zip(*results)]
    assert 0 < min(errors) <= max(errors) < 0.02


def test_padding_does_not_count_as_load():
    model, tokens = small("qwen3_custom", "30BA3B", **EXPERTS), torch.randint(99, (1, 20))
    padded = model(tokens, tokens.masked_fill(torch.arange(20) >= 12, -100)).reported
    alone = model(tokens[:, :12], tokens[:, :12]).reported
    torch.testing.assert_close(padded, alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", MODELS)
def test_a_packed_document_has_the_logits_that_it_has_alone(case):
    name, flavor, changes = MODELS[case]
    model, tokens = small(name, flavor, attn_mask_type="block_causal", **changes), torch.randint(99, PACKED.shape)
    packed = model(tokens, positions=PACKED).logits
    for sequence, first, end in ((0, 0, 7), (0, 7, 137), (0, 137, 138), (0, 138, 160), (1, 100, 160)):
        torch.testing.assert_close(
            packed[sequence, first:end], model(tokens[None, sequence, first:end]).logits[0], atol=1e-4, rtol=0
        )
    assert not torch.allclose(packed, model(tokens).logits, atol=0.1)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@torch.no_grad()
def test_the_mask_for_gpus_is_the_mask_for_cpus(monkeypatch):
    """Uncompiled, FlexAttention asks about every pair, so the blocks that a GPU would skip are checked apart."""
    monkeypatch.setattr(attention, "_compiled_flex_attention", lambda: flex_attention)
    positions = torch.cat([PACKED, torch.arange(300).expand(2, -1)], dim=1)
    blocks, dense = block_mask(positions), dense_mask(positions)
    q, k, v = torch.randn(2, 460, 4, 16), torch.randn(2, 460, 2, 16), torch.randn(2, 460, 2, 16)
    torch.testing.assert_close(attention.attend(q, k, v, blocks), attention.attend(q, k, v, dense))
    needed = torch.nn.functional.max_pool2d(dense.float(), 128, ceil_mode=True)
    assert torch.equal(blocks.to_dense().float(), needed) and not needed[0, 0, 3, 0]
