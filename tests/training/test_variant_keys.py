"""The keys for windows, biases, norms and RoPE: what they count as, and that split jobs train alike."""

import pytest

from oellm.errors import UserError
from oellm.models import torch_free
from oellm.weights.hugging_face import inexpressible
from tests.models.small import EXPERTS, small
from tests.models.test_flavors import resolved
from tests.support.ranks import plan_for, train
from tests.training.cases import SHORT, assert_same_training, degrees
from tests.training.test_parallelism import with_flex_attention

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
BIASES = {"attention_bias": True, "mlp_bias": True}
DYNAMIC = {"rope_scaling_type": "dynamic", "rope_scaling_factor": 2, "rope_original_max_position_embeddings": 16}
OLMO = {"norm_position": "after", "qk_norm_span": "all_heads"}
COMPILED = {"compile.enable": True, "compile.backend": "aot_eager"}


@pytest.mark.parametrize(("length", "hidden_keys"), [(4, 0), (100, 2 * 95)])
def test_flops_count_the_keys_inside_a_window(length, hidden_keys):
    full, windowed = (small("qwen3_custom", "125M", n_layers=3, **keys).shape for keys in ({}, WINDOWS))
    saved = torch_free.describe(full, length).flops_per_token - torch_free.describe(windowed, length).flops_per_token
    assert saved == 12 * full.n_heads * full.head_dim * hidden_keys


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sliding_window": 5}, "Set model.layer_types"),
        ({"rope_scaling_factor": 4}, "only beside model.rope_scaling_type"),
        ({"rope_scaling_type": "linear"}, "needs model.rope_scaling_factor"),
        ({"rope_scaling_type": "yarn", "rope_scaling_factor": 4}, "needs model.rope_original_max_position_embeddings"),
        ({"rope_beta_fast": 4}, "Set model.rope_scaling_type"),
        ({"sliding_rope_theta": 100}, "Set model.layer_types"),
        ({"rope_layers": [1, 2]}, "must hold only 1"),
        ({"rope_layers": [1, 1, 1, 0]}, "none of the 2 block"),
        ({"partial_rotary_factor": 0.3}, "gives 19 of a head's 64 channels"),
        ({"attn_gate_bias": False}, "Set model.attn_gate_type"),
        ({"name": "gpt_plus", "qk_norm_span": "all_heads"}, "is a key of qwen3_custom"),
        ({"moe_enabled": True, "mlp_bias": True}, "mlp_bias cannot be set for experts"),
        ({"moe_enabled": True, "hidden_act": "gelu"}, "hidden_act cannot be set for experts"),
    ],
)
def test_a_key_that_would_not_count_is_refused(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        resolved(tmp_path, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_layers": [0], "rope_theta": 100},
        {"layer_types": ["sliding_attention"], "sliding_rope_theta": 100, "rope_theta": 100},
        {**WINDOWS, "rope_layers": [0, 1], "sliding_rope_theta": 100},
        {"qk_norm": False, "qk_norm_span": "all_heads"},
        {"attention_bias": True, "qkv_bias": True},
    ],
)
def test_a_key_that_another_one_switches_off_gets_a_warning(tmp_path, keys):
    (warning,) = resolved(tmp_path, **keys)[1].warnings
    assert f"model.{list(keys)[-1]} has no effect" in warning


@pytest.mark.parametrize(
    ("flavor", "keys", "reason"),
    [
        ("125M", BIASES, "model.mlp_bias is true, and its Qwen3 has only false"),
        ("125M", {"rope_layers": [1, 0]}, "model.rope_layers is [1, 0], and its Qwen3 has no such setting"),
        ("125M", {"norm_position": "after"}, 'model.qk_norm_span is "head", and its OLMo 2 has only "all_heads"'),
        ("125M", {**OLMO, **WINDOWS, **DYNAMIC}, "scaled in the sliding layers too"),
        ("30BA3B", {**WINDOWS, **EXPERTS}, "in all or in none"),
    ],
)
def test_what_transformers_would_ignore_is_not_exported(flavor, keys, reason):
    assert reason in inexpressible(small("qwen3_custom", flavor, **keys).shape)


@pytest.mark.parametrize(
    ("mask", "split", "prepare"),
    [
        ("causal", {**degrees(tensor=2), **COMPILED}, with_flex_attention),
        ("block_causal", degrees(pipeline=2), None),
        pytest.param("block_causal", {**degrees(shard=2), **COMPILED}, with_flex_attention, marks=pytest.mark.thorough),
    ],
)
def test_a_split_job_trains_as_one_process_does(tiny_job, one_process, mask, split, prepare):
    keys = {**WINDOWS, **BIASES, **DYNAMIC, "hidden_act": "gelu", "attn_mask_type": mask}
    settings = {**SHORT, **{f"model.{key}": value for key, value in keys.items()}}
    assert_same_training(train(tiny_job({**settings, **split}), ranks=2, prepare=prepare), one_process(settings))


SWITCHES = {
    **WINDOWS,
    "n_layers": 3,
    "rope_layers": [1, 1, 0],
    "sliding_rope_theta": 20,
    "partial_rotary_factor": 0.5,
    "qkv_bias": True,
    "attn_gate_type": "elementwise_dense",
    "attn_mask_type": "block_causal",
}
BOTH_SIDES = {"norm_position": "both"}
ALL_CHECKPOINTED = {"activation_checkpoint.mode": "full"}
BY_OPERATION = {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}


@pytest.mark.parametrize(
    ("norms", "split"),
    [
        (OLMO, {**degrees(shard=2), **ALL_CHECKPOINTED, **COMPILED}),
        (OLMO, {**degrees(replicate=2), **BY_OPERATION}),
        (BOTH_SIDES, degrees(tensor=2)),
        pytest.param(OLMO, degrees(pipeline=2), marks=pytest.mark.thorough),
        pytest.param(BOTH_SIDES, {**degrees(shard=2), **BY_OPERATION}, marks=pytest.mark.thorough),
        pytest.param(BOTH_SIDES, {**degrees(replicate=2), **ALL_CHECKPOINTED}, marks=pytest.mark.thorough),
        pytest.param({"norm_position": "after"}, {**degrees(tensor=2), **COMPILED}, marks=pytest.mark.thorough),
    ],
)
def test_the_switches_of_a_block_train_on_two_ranks_as_on_one(tiny_job, one_process, norms, split):
    settings = {**SHORT, **{f"model.{key}": value for key, value in {**SWITCHES, **norms}.items()}}
    assert_same_training(train(tiny_job({**settings, **split}), ranks=2), one_process(settings))


def test_a_norm_across_heads_is_refused_under_tensor_parallelism(tiny_job):
    with pytest.raises(UserError, match=r"tensor_parallel_degree = 2 splits the heads, and model\.qk_norm_span"):
        plan_for(tiny_job({"model.qk_norm_span": "all_heads", **degrees(tensor=2)}), ranks=2)
