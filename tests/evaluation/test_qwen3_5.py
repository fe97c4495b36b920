"""Qwen3.5: folders that Transformers writes are read, trained on and exported, and so is a hybrid made from keys."""

from dataclasses import replace

import pytest
import torch

from oellm.evaluation.sampling import Sampling, sample
from oellm.hub.transformers_process import run_with_transformers
from oellm.models.shape import FULL, LINEAR
from oellm.weights.hugging_face import inexpressible, shape_of
from oellm.weights.stored import find_model
from tests.evaluation.support import here, model_of
from tests.support.jobs import TINY
from tests.support.ranks import train
from tests.support.tokenizer_folders import byte_level, put

TOKENS = torch.arange(3, 240, 3)[None]  # More than one chunk.
TEXT = {"model_type": "qwen3_5_text", "vocab_size": 257, "eos_token_id": 256, "max_position_embeddings": 99}
TEXT |= {"hidden_size": 36, "intermediate_size": 23, "num_hidden_layers": 4}
TEXT |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24}
TEXT |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 7}
# Narrow heads often read nearly nothing. At the default epsilon, their norm magnifies rounding errors to 1e-4.
TEXT |= {"rms_norm_eps": 1e-4}
ROPE = {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 36}
TIED = {"tie_word_embeddings": True}
CONFIGS = {
    "defaults": TEXT,
    "listed": {
        **TEXT,
        "layer_types": [FULL, LINEAR, FULL, LINEAR],
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "rope_parameters": ROPE,
    },
    "only-attention": {**TEXT, "full_attention_interval": 1},
    "multimodal": {"model_type": "qwen3_5", "text_config": {**TEXT, **TIED}, "vision_config": VISION, **TIED},
}
FROM_KEYS = {
    "model.layer_types": [LINEAR, FULL],
    "model.attn_mask_type": "block_causal",
    "model.attn_gate_type": "elementwise_dense",
    "model.attn_gate_bias": False,
}
# Writes random weights into each folder that has none.
REFERENCE = """
import json, os, pathlib, sys
os.environ["USE_HUB_KERNELS"] = "0"
import torch, transformers

torch.manual_seed(0)
torch.set_grad_enabled(False)
results, tokens = {}, torch.tensor(json.loads(sys.argv[2]))
for folder in sorted(filter(pathlib.Path.is_dir, pathlib.Path(sys.argv[1]).iterdir())):
    config, text = transformers.AutoConfig.from_pretrained(folder), (folder / "config.json").read_text()
    is_multimodal = config.model_type == "qwen3_5"
    models = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    if not (folder / "model.safetensors").exists():
        model = models.from_config(config)
        for name, parameter in model.named_parameters():
            parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("A_log"):
                parameter[::2] -= 6  # Their initial decay is so strong that no state would reach the next chunk.
        model.save_pretrained(folder)
        (folder / "config.json").write_text(text)
    model = models.from_pretrained(folder)
    generated = model.generate(tokens[:, :9], max_new_tokens=12, do_sample=False, eos_token_id=None)[0, 9:]
    results[folder.name] = {"generated": generated.tolist(), "logits": model(tokens).logits[0, ::4].tolist()}
print(json.dumps(results))
"""


def results_of_transformers(root):
    put(root / "script.py", REFERENCE)
    return run_with_transformers(root / "script.py", root, str(TOKENS.tolist()), needed_for="This test")


def assert_same_results(folder, theirs):
    model = model_of(folder)
    torch.testing.assert_close(model(TOKENS).logits[0, ::4], torch.tensor(theirs["logits"]), atol=1e-4, rtol=0)
    assert sample(model, TOKENS[0, :9].tolist(), Sampling(max_tokens=12), 257, []) == [theirs["generated"]]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    root = tmp_path_factory.mktemp("qwen3_5")
    for name, config in CONFIGS.items():
        put(byte_level(root / name) / "config.json", config)
    return root, results_of_transformers(root)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_cached_samples_are_those_of_transformers(theirs, name):
    root, results = theirs
    assert_same_results(root / name, results[name])


def test_transformers_reads_the_exports_of_trained_hybrids(theirs, tiny_job, tmp_path):
    root, _ = theirs
    without_sizes = {key: None for key in TINY if key.startswith("model.")}
    job = tiny_job({**without_sizes, "checkpoint.initial_load_path": root / "listed", "training.steps": 1}, "imported")
    models = {
        "multimodal": root / "multimodal",
        "imported": train(job, ranks=2),
        "from-keys": train(tiny_job({**FROM_KEYS, "training.steps": 2})),
    }
    assert find_model(str(models["imported"])).shape == find_model(str(root / "listed")).shape
    for name, model in models.items():
        here("export", model, "--output", tmp_path / "exports" / name, "--dtype=float32")
        assert "Qwen3_5ForCausalLM" in (tmp_path / "exports" / name / "config.json").read_text()
    exported = results_of_transformers(tmp_path / "exports")
    for name, model in models.items():
        assert_same_results(model, exported[name])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**TEXT, "hidden_act": "gelu"}, "has only silu"),
        ({**TEXT, "layer_types": [LINEAR]}, "for each of the 4 layers"),
        ({**CONFIGS["multimodal"], "quantization_config": {"bits": 4}}, "not quantized"),
    ],
)
def test_a_refusal_names_its_cause(config, message):
    with pytest.raises(ValueError, match=message):
        shape_of(config)


@pytest.mark.parametrize(
    "change", [{"hidden_act": "gelu"}, {"attn_gate_bias": True}, {"attn_gate_type": "none"}, {"layer_types": (LINEAR,)}]
)
def test_a_hybrid_that_transformers_would_compute_differently_is_no_qwen3_5(change):
    (name,) = change
    assert f"model.{name}" in inexpressible(replace(shape_of(TEXT), **change))
