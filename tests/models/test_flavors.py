import pytest
import torch

from oellm.config.load import load_job
from oellm.errors import UserError
from oellm.models.decoder import Decoder
from oellm.models.flavors import FLAVORS, flavor_shape, resolve_shape
from tests.support.jobs import write_job

# Millions of parameters, as Titan-OELLM declares its flavors and as Qwen's checkpoints have them.
MILLIONS = {
    "debugmodel": 39.4,
    "125M": 231.1,
    "125M768": 222.9,
    "130Msci": 124.6,
    "0.5B": 630.1,
    "0.6B": 751.6,
    "1.7B": 1777.0,
    "1.7Bsci": 2233.0,
    "4B": 5166.4,
    "8B": 9479.0,
    "14B": 12566.3,
    "32B": 32762.1,
    "debugmodel_moe": 239.9,
    "600M-A60M": 583.7,
    "30BA3B": 30532.1,
    "235BA22B": 235093.6,
    "Qwen3-0.6B": 596.0,
    "Qwen3-1.7B": 1720.6,
    "Qwen3-4B": 4022.5,
    "Qwen3-8B": 8190.7,
    "Qwen3-14B": 14768.3,
    "Qwen3-32B": 32762.1,
    "Qwen3-30B-A3B": 30532.1,
    "Qwen3-235B-A22B": 235093.6,
}


def resolved(folder, **keys):
    job = load_job(write_job(folder / "job.toml", {f"model.{key}": value for key, value in keys.items()}))
    return resolve_shape(job, 1000), job


def test_flavors_have_their_declared_sizes():
    sizes = {flavor: flavor_shape("qwen3_custom", flavor).parameters for flavor in FLAVORS["qwen3_custom"]}
    assert {flavor: round(size / 1e6, 1) for flavor, size in sizes.items()} == MILLIONS


@pytest.mark.parametrize("name", FLAVORS)
def test_every_flavor_builds_the_parameters_that_it_lists(name):
    for flavor in FLAVORS[name]:
        shape = flavor_shape(name, flavor, n_layers=2)
        with torch.device("meta"):
            built = {name: tuple(parameter.shape) for name, parameter in Decoder(shape, 8).named_parameters()}
        assert built == shape.weights(), flavor


@pytest.mark.parametrize(
    ("flavor", "layers", "activation", "width"),
    [
        ("0.5B", 2, "swiglu", 4096),
        ("0.5B", 2, "silu", 6144),
        ("0.5B", 3, "swiglu", 1856),  # The root of 2 w**2 + 3 * 1024 w = 3 * 1024 * 4096 is 1855.2.
        ("0.5B", 4, "swiglu", 1472),
        ("0.5B", 3, "silu", 2688),
        ("0.5B", 4, "silu", 1856),
        ("cc330M", 2, "swiglu", 3200),
        ("8B", 3, "silu", 10752),
    ],
)
def test_the_mlp_of_gpt_plus_keeps_its_size_at_any_depth(flavor, layers, activation, width):
    assert flavor_shape("gpt_plus", flavor, mlp_layers=layers, mlp_activation=activation).hidden_dim == width


def test_only_written_keys_override_a_flavor(tmp_path):
    shape, _ = resolved(tmp_path, flavor="130Msci", n_layers=3)
    assert (shape.n_layers, shape.head_dim, shape.enable_weight_tying, shape.vocab_size) == (3, 64, True, 1000)
    shape, _ = resolved(tmp_path, name="gpt_plus", flavor="cc50M", dim=64)
    assert (shape.head_dim, shape.hidden_dim, shape.n_kv_heads, shape.enable_weight_tying) == (32, 256, 2, True)
    assert not resolved(tmp_path, name="gpt_plus", flavor="cc50M", tie_embedding=False)[0].enable_weight_tying


def test_keys_of_the_other_model_are_inert_at_their_defaults_and_refused_otherwise(tmp_path):
    shape, job = resolved(tmp_path, rope_scaling_factor=8.0, qk_norm_type="QKNormPlus", tie_embedding=False)
    assert (shape, job.warnings) == (resolved(tmp_path)[0], [])
    assert (shape.rope_scaling_factor, shape.qk_norm_type) == (1, "None")
    assert not resolved(tmp_path, name="gpt_plus", moe_enabled=False, moe_inter_dim=768)[1].warnings
    for keys in ({"mlp_layers": 3}, {"tie_embedding": True}, {"name": "gpt_plus", "moe_enabled": True}):
        with pytest.raises(UserError, match="is a key of"):
            resolved(tmp_path, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"moe_top_k": 2},
        {"flavor": "30BA3B", "hidden_dim": 64},
        {"name": "gpt_plus", "attn_gate_bias": False},
        {"name": "gpt_plus", "attn_gate_type": "scalar", "attn_gate_lowrank_dim": 8},
        {"name": "gpt_plus", "rope_scaling_factor": 1, "rope_low_freq_factor": 2},
        {"use_flex_attn": True},
    ],
)
def test_a_key_that_others_leave_idle_is_reported(tmp_path, keys):
    (warning,) = resolved(tmp_path, **keys)[1].warnings
    assert f"model.{list(keys)[-1]} has no effect" in warning


@pytest.mark.parametrize(("name", "tied"), [("qwen3_custom", False), ("qwen3_custom", True), ("gpt_plus", True)])
def test_initial_weights(name, tied):
    with torch.device("meta"):
        model = Decoder(flavor_shape(name, "debugmodel", n_layers=2, vocab_size=2000, enable_weight_tying=tied), 64)
    model.to_empty(device="cpu").init_weights()
    spreads = {name: parameter.std().item() for name, parameter in model.named_parameters()}
    expected = {
        "tok_embeddings.weight": 0.02 if tied else 1,
        "layers.0.attention.wo.weight": 0.02 / 2**0.5,
        "layers.1.feed_forward.w2.weight": 0.01,
        "layers.1.feed_forward.w3.weight": 0.02,
        **({} if tied else {"output.weight": 128**-0.5}),
    }
    assert {name: spreads[name] for name in expected} == pytest.approx(expected, rel=0.03)
    assert (model.output.weight is model.tok_embeddings.weight) == tied
    tokens = torch.randint(2000, (2, 4, 64))
    assert model(*tokens).item() / 256 == pytest.approx(7.6, abs=0.7)  # ln 2000
