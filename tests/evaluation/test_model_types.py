"""Export accepts only what a model type claims."""

from dataclasses import dataclass, field, fields, replace

import pytest
import torch
from safetensors.torch import load_file

from oellm.config.schema import KEYS
from oellm.models.shape import Shape
from oellm.weights.hugging_face import config_of, inexpressible, shape_of
from oellm.weights.model_types import MODEL_TYPES
from oellm.weights.pairings import their_sizes
from tests.evaluation.support import here
from tests.support.model_folders import save
from tests.support.tokenizer_folders import byte_level, put

SHAPES = {name: shape_of({"model_type": name, "num_hidden_layers": 4}) for name in MODEL_TYPES}
each_type = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@dataclass(frozen=True)
class LaterShape(Shape):
    logit_cap: float = 0.0
    logit_scale: float | None = None
    options: dict = field(default_factory=dict)


@each_type
def test_a_shape_survives_its_config(shape):
    assert shape_of(config_of(shape, 64, "float32")) == shape


@each_type
@pytest.mark.parametrize(("name", "value"), [("logit_cap", 30.0), ("logit_scale", 0.5), ("options", {"taps": 4})])
def test_a_field_that_nobody_mapped_must_have_its_default(shape, name, value):
    later = LaterShape(**{each.name: getattr(shape, each.name) for each in fields(shape)})
    assert inexpressible(later) is None
    assert f"model.{name} is " in inexpressible(replace(later, **{name: value}))


@each_type
@pytest.mark.parametrize("name", ["name", "layer_types", "mlp_layer_types", "hidden_act", "rope_scaling_type"])
def test_a_kind_that_nobody_mapped_is_refused(shape, name):
    in_second_block = {"layer_types": ("full_attention", "made_up"), "mlp_layer_types": (shape.mlps[0], "made_up")}
    value = in_second_block.get(name, "made_up")
    reason = inexpressible(replace(shape, **{name: value}))
    assert f"model.{name}" in reason and '"made_up"' in reason


def test_experts_are_exported_in_every_layer_or_not_at_all():
    shape = SHAPES["qwen3_moe"]
    by_name = replace(shape, moe_enabled=False, mlp_layer_types=("sparse",))
    assert config_of(by_name, 64, "float32") == config_of(shape, 64, "float32")
    assert 'mlp_layer_types has "dense"' in inexpressible(replace(shape, mlp_layer_types=("dense", "sparse")))


def test_what_has_no_effect_on_the_logits_does_not_stop_an_export():
    shape = replace(SHAPES["qwen3"], init_scheme="torchtitan", moe_top_k=2, attn_gate_bias=False, sliding_window=7)
    assert config_of(shape, 64, "float32") == config_of(SHAPES["qwen3"], 64, "float32")
    assert "model.moe_route_scale" in inexpressible(replace(SHAPES["qwen3_moe"], moe_route_scale=2.0))


def test_each_activation_of_a_job_is_exported():
    for name in KEYS["model.hidden_act"].choices:
        assert config_of(replace(SHAPES["llama"], hidden_act=name), 64, "float32")["hidden_act"] == name


def test_fused_tensors_and_gains_around_zero_come_back_bit_for_bit_in_bfloat16(tmp_path):
    sizes = {"hidden_size": 24, "intermediate_size": 10, "num_hidden_layers": 4, "head_dim": 8, "vocab_size": 257}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    config = {"model_type": "qwen3_5_text", "max_position_embeddings": 16, **sizes}
    put(byte_level(tmp_path / "model") / "config.json", config)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: (0.05 * torch.randn(size, generator=generator)).bfloat16()
        for name, size in their_sizes(shape_of(config)).items()
    }
    save(weights, tmp_path / "model/model.safetensors")
    here("export", tmp_path / "model", "--output", tmp_path / "export", "--dtype=bfloat16")
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), weights, atol=0, rtol=0)
