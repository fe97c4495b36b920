"""Our forward pass against Transformers', on the same weights."""

import re
from dataclasses import asdict, replace

import torch

from oellm.models.decoder import Decoder
from oellm.models.flavors import flavor_shape
from tests.support.commands import reference

SMALL = flavor_shape(
    "qwen3_custom", "0.6B", dim=32, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=16, hidden_dim=48, vocab_size=99
)
CASES = [SMALL, replace(SMALL, enable_weight_tying=True, rope_theta=100.0, norm_eps=1e-2)]
NAMES = {
    r"^tok_embeddings": "model.embed_tokens",
    r"^(layers|norm)": r"model.\1",
    r"^output": "lm_head",
    r"attention\.w(.)": r"self_attn.\1_proj",
    r"attention\.": "self_attn.",
    r"attention_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
    r"feed_forward": "mlp",
    r"\.w1": ".gate_proj",
    r"\.w2": ".down_proj",
    r"\.w3": ".up_proj",
}
SCRIPT = """
import json, sys, torch, transformers
differences = []
for shape, weights, tokens, logits in torch.load(sys.argv[1]):
    config = transformers.Qwen3Config(
        vocab_size=shape["vocab_size"], hidden_size=shape["dim"], intermediate_size=shape["hidden_dim"],
        num_hidden_layers=shape["n_layers"], num_attention_heads=shape["n_heads"], head_dim=shape["head_dim"],
        num_key_value_heads=shape["n_kv_heads"], rms_norm_eps=shape["norm_eps"],
        tie_word_embeddings=shape["enable_weight_tying"],
        rope_parameters={"rope_type": "default", "rope_theta": shape["rope_theta"]},
    )
    model = transformers.Qwen3ForCausalLM(config).eval()
    model.load_state_dict(weights)
    differences.append((model(tokens).logits - logits).abs().max().item())
print(json.dumps(differences))
"""


def their_name(name):
    for ours, theirs in NAMES.items():
        name = re.sub(ours, theirs, name)
    return name


@torch.no_grad()
def test_logits_equal_those_of_transformers(tmp_path):
    torch.manual_seed(0)
    cases = []
    for shape in CASES:
        model, tokens = Decoder(shape, 200), torch.randint(99, (2, 200))
        model.init_weights()
        for parameter in model.parameters():  # Far from the start, where every block is nearly the identity.
            parameter += 0.2 * torch.randn_like(parameter)
        weights = {their_name(name): tensor for name, tensor in model.state_dict().items()}
        cases.append((asdict(shape), weights, tokens, model(tokens)))
    torch.save(cases, tmp_path / "cases.pt")
    differences = reference(SCRIPT, tmp_path / "cases.pt")
    assert len(differences) == len(CASES) and max(differences) < 1e-4, differences
