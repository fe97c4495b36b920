"""Our shapes and parameter names against those of Transformers' Qwen3, Qwen3-MoE and Llama. Torch-free."""

from __future__ import annotations

import re
from typing import Any

from oellm.config.key import show
from oellm.models.shape import FULL, SLIDING, Shape, Sizes, is_expert
from oellm.weights.hugging_face_rope import read_keys, rope_config, rope_settings

ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM", "llama": "LlamaForCausalLM"}
_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "enable_weight_tying": "tie_word_embeddings",
    "attention_bias": "attention_bias",
    "hidden_act": "hidden_act",
}
_EXPERTS = {
    "moe_num_experts": "num_experts",
    "moe_top_k": "num_experts_per_tok",
    "moe_inter_dim": "moe_intermediate_size",
    "moe_route_norm": "norm_topk_prob",
}
_SAME_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}
# What Transformers takes for a key that a config leaves out.
_COMMON_DEFAULTS = {
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
    "hidden_act": "silu",
}
_QWEN3_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 32768, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
    },
    "qwen3": {
        **_QWEN3_DEFAULTS,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_window_layers": 28,
    },
    "qwen3_moe": {
        **_QWEN3_DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
}
# What only we can vary, each at the one value that Transformers has.
_OUR_FIXED = {"qk_norm_type": "None", "mlp_layers": 2, "mlp_activation": "swiglu", "attn_gate_type": "none"}
_OUR_FIXED_ROUTING: dict[str, Any] = {
    "qk_norm": True,
    "moe_num_shared_experts": 0,
    "moe_score_func": "softmax",
    "moe_score_before_experts": False,
    "moe_route_scale": 1.0,
}
_RENAMINGS = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^(layers|norm)\.": r"model.\1.",
    r"^output\.": "lm_head.",
    r"\.attention\.w(.)\.": r".self_attn.\1_proj.",
    r"\.attention\.": ".self_attn.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.(feed_forward|moe\.router|moe)\.": ".mlp.",
    r"\.w1\b": ".gate_proj",
    r"\.w2\b": ".down_proj",
    r"\.w3\b": ".up_proj",
}


def their_names(name: str, shape: Shape) -> list[str]:
    """One name; or for our stack of experts, one for each expert."""
    theirs = name
    for pattern, replacement in _RENAMINGS.items():
        theirs = re.sub(pattern, replacement, theirs)
    if not is_expert(name):
        return [theirs]
    return [theirs.replace(".experts.", f".experts.{number}.") + ".weight" for number in range(shape.moe_num_experts)]


def their_sizes(shape: Shape) -> Sizes:
    return {
        theirs: size[1:] if is_expert(name) else size
        for name, size in shape.weights().items()
        for theirs in their_names(name, shape)
    }


def is_reordered(name: str, shape: Shape) -> bool:
    """gpt_plus rotates neighbouring channels and Transformers the two halves, so these rows change places."""
    return shape.name == "gpt_plus" and name.endswith((".wq.weight", ".wk.weight", ".wq.bias", ".wk.bias"))


def inexpressible(shape: Shape) -> str | None:
    """Why none of the three architectures computes what this shape does."""
    for key, needed in {**_OUR_FIXED, **(_OUR_FIXED_ROUTING if shape.moe_enabled else {})}.items():
        if (value := getattr(shape, key)) != needed:
            nearest = "Qwen3-MoE" if shape.moe_enabled else "Llama"
            return f"model.{key} is {show(value)}, and its {nearest} has only {show(needed)}"
    if not shape.qk_norm and shape.dim % shape.n_heads:
        return f"its Llama needs model.dim = {shape.dim} to be a multiple of model.n_heads = {shape.n_heads}"
    if shape.qk_norm and shape.mlp_bias:
        return "model.mlp_bias is true, and its Qwen3 has no such biases"
    if shape.sliding_layers and not shape.qk_norm:
        return "model.layer_types has sliding windows, and its Llama has none"
    if shape.moe_enabled and 0 < shape.sliding_layers < shape.n_layers:
        return "model.layer_types has both kinds of layer, and its Qwen3-MoE has a window in all or in none"
    return None


def config_of(shape: Shape, max_length: int, dtype: str) -> dict[str, Any]:
    assert not inexpressible(shape)
    kind = "qwen3_moe" if shape.moe_enabled else "qwen3" if shape.qk_norm else "llama"
    names = {**_SIZES, **(_EXPERTS if shape.moe_enabled else {})}
    return {
        "architectures": [ARCHITECTURES[kind]],
        "model_type": kind,
        **{theirs: getattr(shape, ours) for ours, theirs in names.items()},
        **({"mlp_bias": shape.mlp_bias} if kind == "llama" else {}),
        **_window_config(shape),
        **rope_config(shape, max_length),
        "torch_dtype": dtype,
        "dtype": dtype,
        # Without it, or with a later 4.x, Transformers 4.57 takes a large tokenizer for a faulty one of Mistral's.
        "transformers_version": "4.57.2",
    }


def _window_config(shape: Shape) -> dict[str, Any]:
    if not shape.sliding_layers:
        return {}
    kinds = [SLIDING if shape.is_sliding(layer) else FULL for layer in range(shape.n_layers)]
    layers = {"layer_types": kinds, "max_window_layers": kinds.index(SLIDING)}
    return {"use_sliding_window": True, "sliding_window": shape.sliding_window, **layers}


def shape_of(config: dict[str, Any]) -> Shape:
    """Raises ValueError, with a sentence, for a model that we would not compute as Transformers does."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ValueError(f"model_type is {show(kind)}, and oellm reads {', '.join(ARCHITECTURES)}.")
    given = _with_defaults(config)
    if given.get("quantization_config"):
        raise ValueError("it has a quantization_config, and oellm reads only weights that are not quantised.")
    given["hidden_act"] = _SAME_ACTIVATIONS.get(str(given["hidden_act"]), given["hidden_act"])
    if "num_local_experts" in given:
        given["num_experts"] = given["num_local_experts"]
    width, heads = read_keys(given, {"dim": "hidden_size", "n_heads": "num_attention_heads"}).values()
    given.setdefault("num_key_value_heads", heads)
    given.setdefault("head_dim", width // heads)

    values = {"name": "qwen3_custom", "qk_norm": kind != "llama", **read_keys(given, _SIZES)}
    if kind == "llama":  # Qwen3 ignores the key.
        values |= read_keys(given, {"mlp_bias": "mlp_bias"})
    if kind == "qwen3_moe":
        _require_plain_experts(given)
        values |= {"moe_enabled": True, **_OUR_FIXED_ROUTING, **read_keys(given, _EXPERTS)}
    layer_types = _layer_types(given, values["n_layers"])
    if SLIDING in layer_types:
        values |= {"layer_types": layer_types, **read_keys(given, {"sliding_window": "sliding_window"})}
    values |= rope_settings(given, context_of(given))
    if kind == "llama" and values.get("rope_scaling_type") == "llama3":  # That is gpt_plus without its switches.
        values |= {"name": "gpt_plus", "rope_scaling_type": None}
    return Shape(**values)


def _require_plain_experts(given: dict[str, Any]) -> None:
    if given["hidden_act"] != "silu":
        raise ValueError(f"hidden_act is {show(given['hidden_act'])}, and oellm's experts have only silu.")
    for key, needed in {"decoder_sparse_step": 1, "mlp_only_layers": []}.items():
        if given.get(key, needed) != needed:
            raise ValueError(
                f"{key} = {show(given[key])} asks for dense layers among the experts, "
                "and oellm has experts in every layer or in none."
            )


def context_of(config: dict[str, Any]) -> int:
    length = config.get("max_position_embeddings")
    return length if isinstance(length, int) else _DEFAULTS[config["model_type"]]["max_position_embeddings"]


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A null is not the default: it asks for a value that follows from the others, or for none."""
    given = {**_DEFAULTS[config["model_type"]], **config}
    return {**_COMMON_DEFAULTS, **{key: value for key, value in given.items() if value is not None}}


def _layer_types(given: dict[str, Any], layers: int) -> tuple[str, ...]:
    if given["model_type"] == "llama" or not given.get("use_sliding_window") or "sliding_window" not in given:
        return ()
    if given["model_type"] == "qwen3_moe":  # It reads neither layer_types nor max_window_layers.
        return (SLIDING,)
    if "layer_types" not in given:
        if not isinstance(first := given.get("max_window_layers"), int):
            raise ValueError(f"max_window_layers must be a whole number, not {show(first)}.")
        return tuple(FULL if layer < first else SLIDING for layer in range(layers))
    kinds = read_keys(given, {"layer_types": "layer_types"})["layer_types"] or []
    if len(kinds) != layers or not {FULL, SLIDING}.issuperset(kinds):
        raise ValueError(f"layer_types must hold {FULL} or {SLIDING} for each of the {layers} layers.")
    return tuple(kinds)
