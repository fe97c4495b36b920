"""The keys for windows, biases and RoPE scaling: what they count as, and that split jobs train alike."""

import pytest

from oellm.errors import UserError
from oellm.models import torch_free
from oellm.weights.hugging_face import inexpressible
from tests.models.small import EXPERTS, small
from tests.models.test_flavors import resolved
from tests.support.ranks import train
from tests.training.cases import SHORT, assert_same_training, degrees
from tests.training.test_parallelism import with_flex_attention

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
BIASES = {"attention_bias": True, "mlp_bias": True}
DYNAMIC = {"rope_scaling_type": "dynamic", "rope_scaling_factor": 2, "rope_original_max_position_embeddings": 16}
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
        ({"moe_enabled": True, "mlp_bias": True}, "mlp_bias cannot be set for experts"),
        ({"moe_enabled": True, "hidden_act": "gelu"}, "hidden_act cannot be set for experts"),
    ],
)
def test_a_key_that_would_not_count_is_refused(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        resolved(tmp_path, **keys)


@pytest.mark.parametrize(
    ("flavor", "keys", "reason"),
    [
        ("125M", BIASES, "model.mlp_bias is true, and its Qwen3 has only false"),
        ("125M", {**WINDOWS, "qk_norm": False}, "its Llama has none"),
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
