"""Our forward pass against Transformers', on the same weights."""

import re
from dataclasses import asdict

import pytest
import torch

from tests.models.small import EXPERTS, small
from tests.support.commands import reference

LLAMA = {"qk_norm_type": "None", "rope_original_max_position_embeddings": 64, "rope_theta": 1e3}
CASES = {
    "qwen3": ("qwen3_custom", "0.6B", {}),
    "tied": ("qwen3_custom", "Qwen3-0.6B", {"rope_theta": 100.0, "norm_eps": 1e-2}),
    "moe": ("qwen3_custom", "Qwen3-30B-A3B", EXPERTS),
    "llama": ("gpt_plus", "8B", LLAMA),
}
NAMES = {
    r"^tok_embeddings": "model.embed_tokens",
    r"^(layers|norm)": r"model.\1",
    r"^output": "lm_head",
    r"attention\.w(.)": r"self_attn.\1_proj",
    r"attention\.": "self_attn.",
    r"attention_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
    r"feed_forward|moe\.router|moe": "mlp",
    r"\.w1": ".gate_proj",
    r"\.w2": ".down_proj",
    r"\.w3": ".up_proj",
}
SCRIPT = """
import json, sys, torch, transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

results = {}
for case, (shape, weights, tokens, logits) in torch.load(sys.argv[1]).items():
    rope = {"rope_type": "default", "rope_theta": shape["rope_theta"]}
    kind, extra = "qwen3", {}
    if shape["name"] == "gpt_plus":
        kind = "llama"
        rope.update(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
                    original_max_position_embeddings=64)
    if shape["moe_enabled"]:
        kind = "qwen3_moe"
        extra = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16, norm_topk_prob=True)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=shape["vocab_size"], hidden_size=shape["dim"], intermediate_size=shape["hidden_dim"],
        num_hidden_layers=shape["n_layers"], num_attention_heads=shape["n_heads"], head_dim=shape["head_dim"],
        num_key_value_heads=shape["n_kv_heads"], rms_norm_eps=shape["norm_eps"],
        tie_word_embeddings=shape["enable_weight_tying"], rope_parameters=rope, **extra,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.load_state_dict(weights)
    results[case] = (model(tokens).logits - logits).abs().max().item()
    if extra:
        routers = [model(row[None], output_router_logits=True).router_logits for row in tokens]
        results["balance"] = [[load_balancing_loss_func((one,), 8, 2).item() / 2 for one in row] for row in routers]
print(json.dumps(results))
"""


def their_weights(model):
    weights = {}
    for name, tensor in model.state_dict().items():
        if model.shape.name == "gpt_plus" and name.endswith(("wq.weight", "wk.weight")):
            tensor = tensor.unflatten(0, (-1, 8, 2)).transpose(1, 2).flatten(0, 2)  # They rotate halves.
        for ours, theirs in NAMES.items():
            name = re.sub(ours, theirs, name)
        weights[name] = tensor
    for name in [name for name in weights if name.endswith("experts.gate_proj")]:
        halves = [weights.pop(name), weights.pop(name.replace("gate_", "up_"))]
        weights[name.replace("gate_", "gate_up_")] = torch.cat(halves, dim=1)
    return weights


def build(case):
    name, flavor, changes = CASES[case]
    return small(name, flavor, **changes), torch.randint(99, (2, 200))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    path, cases = tmp_path_factory.mktemp("reference") / "cases.pt", {}
    for case in CASES:
        model, tokens = build(case)
        cases[case] = (asdict(model.shape), their_weights(model), tokens, model(tokens).logits.detach())
    torch.save(cases, path)
    return reference(SCRIPT, path)


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_those_of_transformers(theirs, case):
    assert theirs[case] < 1e-4


def test_the_balance_loss_is_theirs_for_each_sequence_and_block(theirs):
    model, tokens = build("moe")
    expected = torch.tensor(theirs["balance"])
    for sequence, by_block in zip(tokens.split(1), expected):
        output = model(sequence, sequence)
        sums_and_counts = torch.stack([reported["balance_loss"] for reported in output.reported.values()])
        torch.testing.assert_close((sums_and_counts[:, 0] / sums_and_counts[:, 1]).float(), by_block)
        added = output.loss - output.by_token["loss"].sum()
        assert added.item() == pytest.approx(1e-3 * 200 * by_block.sum().item(), rel=1e-2)
