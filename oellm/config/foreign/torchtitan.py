"""Job files of stock TorchTitan. Its Qwen3 and its Llama 3 are our two architectures at certain settings."""

from __future__ import annotations

from typing import Any

from oellm.config.flavors import known_flavor
from oellm.config.foreign.draft import Draft

ARCHITECTURES = {"qwen3": "qwen3_custom", "llama3": "gpt_plus"}
_VOCABULARIES = {"qwen3": 151936, "llama3": 128256}
_DEBUG_VOCABULARY = 2048
_DOCUMENT_MASKS = {"attn_mask_type": "block_causal"}
_QWEN3_DEBUG = {"dim": 256, "n_layers": 8, "n_heads": 16, "n_kv_heads": 8, "head_dim": 128, "hidden_dim": 3072}
_LLAMA3_DEBUG = {"dim": 256, "n_layers": 6, "n_heads": 16, "hidden_dim": 768}
_LLAMA3_8B = {"flavor": "8B", "hidden_dim": 14336}

# For each of TorchTitan's flavors, the nearest of ours and the keys of `[model]` in which the two differ.
FLAVORS: dict[str, dict[str, dict[str, Any]]] = {
    "qwen3": {
        "debugmodel": {"flavor": "debugmodel", **_QWEN3_DEBUG, "rope_theta": 1e6, "enable_weight_tying": True},
        "debugmodel_moe": {"flavor": "debugmodel_moe", "moe_inter_dim": 768},
        **{size: {"flavor": f"Qwen3-{size}"} for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B")},
        "235B-A22B": {"flavor": "Qwen3-235B-A22B", "rope_theta": 5e6},
    },
    "llama3": {
        "debugmodel": {"flavor": "debugmodel", **_LLAMA3_DEBUG},
        "debugmodel_flex_attn": {"flavor": "debugmodel", **_LLAMA3_DEBUG, **_DOCUMENT_MASKS},
        "debugmodel_varlen_attn": {"flavor": "debugmodel", **_LLAMA3_DEBUG, **_DOCUMENT_MASKS},
        "8B": _LLAMA3_8B,
        "8B_flex": {**_LLAMA3_8B, **_DOCUMENT_MASKS},
        "8B_varlen": {**_LLAMA3_8B, **_DOCUMENT_MASKS},
        "70B": {"flavor": "70B", "hidden_dim": 28672},
        "405B": {"flavor": "405B", "hidden_dim": 53248},
    },
}
# TorchTitan's defaults, where ours would give another result. Those of its schedule are in schedules.py.
_DEFAULTS = {"model.init_scheme": "torchtitan", "optimizer.decay_norms": True, "validation.freq": 10}


def read_model(draft: Draft) -> None:
    """Replace TorchTitan's model and flavor by ours, and give the open keys its defaults."""
    name = draft["model.name"]
    flavors = FLAVORS[name]
    flavor = known_flavor(draft["model.flavor"], name, flavors, draft.error)

    shape = {f"model.{key}": value for key, value in flavors[flavor].items()}
    if name == "llama3":
        shape["model.qk_norm_type"] = "None"
    draft.written["model.name"] = ARCHITECTURES[name]
    if "model.flavor" in draft:
        draft.take("model.flavor")
        draft.read_as("model.flavor", {key: value for key, value in shape.items() if key not in draft})
    else:  # Weights to start from may bring another shape.
        draft.defaults |= shape

    draft.defaults |= _DEFAULTS
    if flavor.startswith("debugmodel"):
        draft.defaults["model.vocab_size"] = _DEBUG_VOCABULARY
    else:
        draft.defaults["model.vocab_size"] = _VOCABULARIES[name]
