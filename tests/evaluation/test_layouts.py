"""A folder that Transformers loads gives its logits, however the weights and the config are laid out."""

import pytest
import torch

from oellm.errors import UserError
from oellm.hub.transformers_process import run_with_transformers
from oellm.weights.hub_model import safetensors_entries
from oellm.weights.stored import find_model
from tests.evaluation.support import here_json, model_of, refused
from tests.support.model_folders import (
    EMBEDDING,
    HEAD,
    llama_weights,
    random_weights,
    save,
    write_config,
    write_llama,
)
from tests.support.tokenizer_folders import byte_level, put

TOKENS = torch.arange(3, 240, 5)[None]
PLAIN, TIED = llama_weights(), llama_weights(is_tied=True)
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN3 = {"model_type": "qwen3", "head_dim": 8, "num_key_value_heads": 4}
QK_NORMS = random_weights({f"model.layers.0.self_attn.{name}_norm.weight": (8,) for name in "qk"})
EXPERTS = {"experts.gate_up_proj": (3, 16, 32), "experts.down_proj": (3, 32, 8), "gate.weight": (3, 32)}
STACKED = {
    **{name: tensor for name, tensor in {**PLAIN, **QK_NORMS}.items() if ".mlp." not in name},
    **random_weights({f"model.layers.0.mlp.{name}": size for name, size in EXPERTS.items()}),
}


def single(weights, **config):
    def write(folder):
        write_config(folder, **config)
        save(weights, folder / "model.safetensors")

    return write


def sharded(file_name, index_name, save_as):
    def write(folder):
        write_config(folder)
        places = {name: file_name.format(number % 2) for number, name in enumerate(PLAIN)}
        for file in set(places.values()):
            save_as({name: PLAIN[name] for name in PLAIN if places[name] == file}, folder / file)
        put(folder / index_name, {"metadata": {}, "weight_map": places})
        save({HEAD: -PLAIN[HEAD]}, folder / "consolidated.safetensors")  # A stray.

    return write


def pickled(**options):
    def write(folder):
        write_config(folder, tie_word_embeddings=True)
        torch.save({**TIED, HEAD: TIED[EMBEDDING]}, folder / "pytorch_model.bin", **options)

    return write


def renamed(weights, old, new):
    return {name.replace(old, new): tensor for name, tensor in weights.items()}


LAYOUTS = {
    "shards": sharded("model-{}.safetensors", "model.safetensors.index.json", save),
    "pickled shards": sharded("pytorch_model-{}.bin", "pytorch_model.bin.index.json", torch.save),
    "pickled": pickled(),
    "pickled before zip": pickled(_use_new_zipfile_serialization=False),
    "no prefix": single(renamed(TIED, "model.", ""), tie_word_embeddings=True),
    "tied with a copy": single({**TIED, HEAD: TIED[EMBEDDING]}, tie_word_embeddings=True),
    "tied with the head alone": single(renamed(TIED, EMBEDDING, HEAD), tie_word_embeddings=True),
    "tied with another head": single(PLAIN, tie_word_embeddings=True),
    "rotary tables and a value head": single(
        {**PLAIN, "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(4), "v_head.weight": torch.ones(1, 32)}
    ),
    "nulls": single(PLAIN, head_dim=None, num_key_value_heads=None, rope_scaling=None, hidden_act="swish"),
    "new rope": single(PLAIN, rope_parameters={"rope_type": "default", "rope_theta": 50.0}),
    "linear rope": single(PLAIN, rope_theta=50.0, rope_scaling={"type": "linear", "factor": 4.0}),
    "llama 3 without its context": single(PLAIN, rope_scaling=LLAMA3, max_position_embeddings=64),
    "a window on no layer": single({**PLAIN, **QK_NORMS}, **QWEN3, use_sliding_window=True, sliding_window=4),
    "stacked experts": single(
        STACKED, model_type="qwen3_moe", num_local_experts=3, num_experts_per_tok=2, moe_intermediate_size=8
    ),
}
REFERENCE = """
import json, os, pathlib, sys
os.environ["USE_HUB_KERNELS"] = "0"
import torch, transformers

results = {}
for folder in filter(pathlib.Path.is_dir, pathlib.Path(sys.argv[1]).iterdir()):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits = model(torch.tensor(json.loads(sys.argv[2]))).logits
    results[folder.name] = [logits[0, -1].tolist(), model.config.max_position_embeddings]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    for name, write in LAYOUTS.items():
        write(root / name)
    put(root / "script.py", REFERENCE)
    return root, run_with_transformers(root / "script.py", root, str(TOKENS.tolist()), needed_for="This test")


@pytest.mark.parametrize("name", LAYOUTS)
def test_logits_and_context_are_those_of_transformers(theirs, name):
    logits, context = theirs[1][name]
    torch.testing.assert_close(
        model_of(theirs[0] / name)(TOKENS).logits[0, -1], torch.tensor(logits), atol=1e-4, rtol=0
    )
    assert find_model(str(theirs[0] / name)).max_length == context


def test_a_head_of_its_own_is_seen_before_training(theirs):
    assert not find_model(str(theirs[0] / "tied with another head")).shape.enable_weight_tying
    assert find_model(str(theirs[0] / "tied with a copy")).shape.enable_weight_tying


@pytest.mark.parametrize("indexed", [0, 1])
def test_the_index_says_which_copy_of_a_tensor_counts(tmp_path, indexed):
    files = ["model-0.safetensors", "model-1.safetensors"]
    write_config(tmp_path)
    save({HEAD: PLAIN[HEAD]}, tmp_path / files[indexed])
    save({**PLAIN, HEAD: -PLAIN[HEAD]}, tmp_path / files[1 - indexed])
    places = {**dict.fromkeys(PLAIN, files[1 - indexed]), HEAD: files[indexed]}
    put(tmp_path / "model.safetensors.index.json", {"weight_map": places})
    assert torch.equal(model_of(tmp_path).output.weight, PLAIN[HEAD])


@pytest.mark.parametrize("kept_bytes", [0, 40, 5000])
def test_a_truncated_pickle_is_named(tmp_path, kept_bytes):
    pickled()(tmp_path)
    file = tmp_path / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=r"pytorch_model\.bin .*ownload it again"):
        model_of(tmp_path)


def test_added_tokens_may_lie_beyond_the_embedding(tmp_path):
    folder = write_llama(byte_level(tmp_path / "model", specials=["<pad>"], pad_token="<pad>"))
    assert (
        len(here_json("generate", folder, "--prompt=a", "--temperature=0", "--max-tokens=2")["samples"][0]["ids"]) == 2
    )
    assert '"<pad>" the id 257, beyond' in refused("generate", folder, "--prompt=a<pad>")
    larger = byte_level(tmp_path / "larger", merges=["a b"])
    assert "has 258 ids" in refused("generate", folder, "--tokenizer", larger)


@pytest.mark.parametrize(
    "header",
    [b"", b"[]", b"{", b'{"a": 1}', b'{"a": {}}', b'{"a": {"dtype": "F32", "shape": null, "data_offsets": [0, 0]}}'],
)
def test_a_damaged_safetensors_header_is_named(tmp_path, header):
    file = tmp_path / "model.safetensors"
    for content in (len(header).to_bytes(8, "little") + header, header, b"version https://git-lfs.github.com/spec/v1"):
        file.write_bytes(content)
        with pytest.raises(UserError, match="is truncated, or is not safetensors"):
            safetensors_entries(file)
