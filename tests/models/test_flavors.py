import pytest
import torch

from oellm.config.flavors import FLAVORS, flavor_shape
from oellm.config.load import load_job
from oellm.config.model_shape import resolve_shape
from oellm.config.schema import KEYS
from oellm.errors import UserError
from oellm.models import torch_free
from oellm.models.decoder import Decoder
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
    result = resolve_shape(job, 1000)
    return result.shape, result


def test_flavors_have_their_declared_sizes():
    sizes = {
        flavor: torch_free.describe(flavor_shape("qwen3_custom", flavor)).parameter_count
        for flavor in FLAVORS["qwen3_custom"]
    }
    assert {flavor: round(size / 1e6, 1) for flavor, size in sizes.items()} == MILLIONS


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


def test_a_flavor_and_a_choice_may_have_any_letter_case(tmp_path):
    shape, result = resolved(tmp_path, name="GPT_plus", flavor="1.8b", mlp_activation="SiLU")
    assert (result.job["model.flavor"], shape.name, shape.mlp_activation) == ("1.8B", "gpt_plus", "silu")


@pytest.mark.parametrize(
    "keys",
    [
        *({name.removeprefix("model."): key.default} for name, key in KEYS.items() if key.model == "gpt_plus"),
        {"mlp_layers": 3},
        {"tie_embedding": True},
        {"name": "gpt_plus", "moe_enabled": False},
        {"name": "gpt_plus", "moe_inter_dim": 768},
    ],
)
def test_a_key_of_the_other_model_is_refused_at_any_value(tmp_path, keys):
    with pytest.raises(UserError, match=f"model.{list(keys)[-1]} is a key of"):
        resolved(tmp_path, **keys)


def test_a_resolved_job_lists_keys_of_the_other_model_and_a_flag_asks_for_them(tmp_path):
    shape, result = resolved(tmp_path)
    (tmp_path / "config.toml").write_text(result.job.as_planned().to_toml())
    again = load_job(tmp_path / "config.toml")
    assert again.wrote("model.rope_scaling_factor")
    assert (resolve_shape(again, 1000).shape, resolve_shape(again, 1000).warnings) == (shape, [])
    with pytest.raises(UserError, match="rope_scaling_factor is a key of gpt_plus"):
        resolve_shape(load_job(tmp_path / "config.toml", ["--model.rope_scaling_factor=8"]), 1000)


@pytest.mark.parametrize("keys", [{"model.rope_scaling_factor": 8}, {"model.moe_top_k": 2}])
def test_a_run_that_began_with_an_unused_key_resumes(tmp_path, keys):
    job = load_job(write_job(tmp_path / "job.toml", keys))
    result = resolve_shape(job.with_checkpoint(tmp_path, {}, is_resuming=True), 1000)
    assert torch_free.describe(result.shape).sizes == torch_free.describe(resolved(tmp_path)[0]).sizes
    assert next(iter(keys)) in result.warnings[0]


@pytest.mark.parametrize(
    ("keys", "switch"),
    [
        ({"moe_top_k": 2}, {"moe_enabled": False}),
        ({"flavor": "30BA3B", "hidden_dim": 64}, {"moe_inter_dim": 32}),
        ({"name": "gpt_plus", "attn_gate_bias": False}, {"attn_gate_type": "none"}),
        ({"name": "gpt_plus", "attn_gate_lowrank_dim": 8}, {"attn_gate_type": "scalar"}),
    ],
)
def test_an_unused_key_is_refused_unless_its_switch_is_written_too(tmp_path, keys, switch):
    told = f"model.{list(keys)[-1]} has no effect"
    with pytest.raises(UserError, match=f"{told} .* Set model.{next(iter(switch))}"):
        resolved(tmp_path, **keys)
    (warning,) = resolved(tmp_path, **keys, **switch)[1].warnings
    assert told in warning


def test_the_loss_trains_the_router_of_a_single_expert(tmp_path):
    sizes = {"dim": 16, "n_layers": 1, "head_dim": 8, "moe_inter_dim": 8, "moe_num_experts": 4}
    shape, result = resolved(tmp_path, flavor="debugmodel_moe", moe_top_k=1, moe_aux_loss_coeff=0, **sizes)
    assert (result.job["model.moe_route_norm"], result.warnings) == (False, [])
    model = Decoder(shape, 8)
    model.init_weights()
    model(*torch.arange(32).view(2, 2, 8)).loss.backward()
    assert model.layers["0"].moe.router.gate.weight.grad.abs().max() > 1e-6
    assert resolved(tmp_path, flavor="debugmodel_moe", moe_top_k=1, moe_route_norm=True)[0].moe_route_norm
    assert resolved(tmp_path, flavor="debugmodel_moe", moe_top_k=2)[0].moe_route_norm


@pytest.mark.parametrize(("stored_top_k", "is_normalized"), [(1, True), (8, False)])
def test_a_single_expert_stays_normalized_only_if_it_was_trained_so(tmp_path, stored_top_k, is_normalized):
    job = load_job(write_job(tmp_path / "job.toml", {"model.flavor": "debugmodel_moe", "model.moe_top_k": 1}))
    job = job.with_checkpoint(tmp_path, {"model.moe_top_k": stored_top_k, "model.moe_route_norm": True}, False)
    job = job.with_inherited({"model.moe_route_norm": True})
    assert resolve_shape(job, 1000).shape.moe_route_norm == is_normalized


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
    assert model(*tokens).loss.item() / 256 == pytest.approx(7.6, abs=0.7)  # ln 2000
