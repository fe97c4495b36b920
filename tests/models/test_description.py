"""`models/` stands alone, and its torch-free description is the one that the modules give."""

import json
import shutil
import sys

import pytest
import torch

from oellm.config.flavors import FLAVORS, flavor_shape
from oellm.models import torch_free
from oellm.models.decoder import Decoder
from tests.models.small import EXPERTS, SIZES
from tests.support.commands import ROOT, run

BIASES = {"attention_bias": True, "mlp_bias": True}
SWITCHES = [
    ("qwen3_custom", {**BIASES, "qk_norm": False}),
    ("qwen3_custom", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}),
    ("qwen3_custom", {**EXPERTS, "moe_enabled": True, "moe_num_shared_experts": 2}),
    ("qwen3_custom", {**EXPERTS, "moe_enabled": True, "mlp_layer_types": ["dense", "sparse"]}),
    ("qwen3_custom", {"layer_types": ["linear_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 3}),
    ("qwen3_custom", {"norm_position": "after", "qk_norm_span": "all_heads", "qkv_bias": True}),
    ("qwen3_custom", {"norm_position": "both", "attn_gate_type": "elementwise_dense", "partial_rotary_factor": 0.5}),
    ("gpt_plus", {**BIASES, "mlp_layers": 4, "qk_norm_type": "RMSNorm", "attn_gate_type": "scalar"}),
    ("gpt_plus", {"mlp_layers": 3, "mlp_activation": "silu", "qk_norm_type": "None"}),
    ("gpt_plus", {"attn_gate_type": "elementwise_dense", "attn_gate_bias": False}),
    ("gpt_plus", {"attn_gate_type": "elementwise_lowrank", "attn_gate_input": "xv"}),
]
SHAPES = [flavor_shape(name, flavor, n_layers=2) for name in FLAVORS for flavor in FLAVORS[name]]
SHAPES += [flavor_shape(name, "125M", **SIZES, **switches) for name, switches in SWITCHES]

USES_THE_COPY = """
import importlib, json, pathlib, sys
sys.modules["oellm"] = sys.modules["torchtitan"] = None
import torch
for file in pathlib.Path("copied").glob("*.py"):
    importlib.import_module(f"copied.{file.stem}")
from copied.decoder import Decoder
from copied.shape import Shape

model = Decoder(Shape(**json.loads(sys.argv[1])), 8)
model.init_weights()
tokens = torch.arange(8)[None]
print(model(tokens, labels=tokens).loss.item())
"""


def test_the_torch_free_description_is_that_of_the_modules():
    for shape in SHAPES:
        with torch.device("meta"):
            assert Decoder(shape, 64).describe() == torch_free.describe(shape, 64), shape


def test_a_copy_of_the_folder_works_without_oellm_and_torchtitan(tmp_path):
    shutil.copytree(ROOT / "oellm/models", tmp_path / "copied")
    shape = flavor_shape("qwen3_custom", "125M", **SIZES, **SWITCHES[3][1])
    printed = run([sys.executable, "-c", USES_THE_COPY, json.dumps(vars(shape))], cwd=tmp_path).stdout
    model = Decoder(shape, 8)
    model.init_weights()
    tokens = torch.arange(8)[None]
    assert float(printed) == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-6)
