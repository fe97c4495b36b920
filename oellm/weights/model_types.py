"""The Transformers model types that oellm reads and writes, one entry each. Torch-free.

To add a type, add an entry to `MODEL_TYPES`. `hugging_face.py` does the rest, and refuses to export whatever the
entry does not claim.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from oellm.config.key import show
from oellm.models.shape import DENSE, FULL, LINEAR, SLIDING, SPARSE, Shape
from oellm.weights.config_values import Config, read_value, rope_fields, rope_scaling_config


def _no_objection(_: object) -> None:
    return None


@dataclass(frozen=True)
class Fusion:
    """Parameters of a block whose rows Transformers holds in one tensor. It is named after the first."""

    parts: tuple[str, ...]  # Our names, within the block.
    # The rows lie in this many groups, such as one for each head. Each group has its share of every part in turn.
    groups: Callable[[Shape], int] = lambda shape: 1


@dataclass(frozen=True)
class ModelType:
    """How a `Shape` corresponds to the `config.json` of one `model_type`."""

    name: str  # The config's `model_type`.
    title: str  # For messages.
    architecture: str
    is_nearest: Callable[[Shape], bool]  # Whether a shape is to be exported as this type.
    keys: Mapping[str, str]  # From a field of `Shape` to its key in the config.
    defaults: Config  # What Transformers takes for a key that a config leaves out.
    # Fields for which the type has no key, and always has this value. Unlisted fields have the default of `Shape`.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    families: tuple[str, ...] = ("qwen3_custom",)  # The values of `model.name` that it can hold.
    token_mixers: tuple[str, ...] = (FULL,)  # The kinds of layer that it has.
    mlp: str = DENSE
    read_layer_types: Callable[[Config, int], tuple[str, ...]] = lambda config, n_layers: ()
    # Fields that are more than a key's value, with the functions that read and write them. Their results come last.
    other_fields: tuple[str, ...] = ()
    read_other_fields: Callable[[Config], dict[str, Any]] = lambda config: {}
    write_other_keys: Callable[[Shape], Config] = lambda shape: {}
    # How its tensors differ from Llama's. Import finds these by `is_nearest`, so a config's shape must lead to them.
    renamings: Mapping[str, str] = field(default_factory=dict)  # From a pattern in our names to its replacement.
    fusions: tuple[Fusion, ...] = ()
    gains_around_zero: tuple[str, ...] = ()  # Patterns of our gains that it stores as w, and uses as 1 + w.
    # Limits that concern several values at once. Each returns the reason for a refusal, or None.
    export_problem: Callable[[Shape], str | None] = _no_objection
    import_problem: Callable[[Config], str | None] = _no_objection


_COMMON_KEYS = {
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
_QWEN3_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 32768, "sliding_window": 4096}


def _llama_export_problem(shape: Shape) -> str | None:
    if shape.dim % shape.n_heads:
        return f"its Llama needs model.dim = {shape.dim} to be a multiple of model.n_heads = {shape.n_heads}"
    return None


LLAMA = ModelType(
    name="llama",
    title="Llama",
    architecture="LlamaForCausalLM",
    is_nearest=lambda shape: True,
    keys={**_COMMON_KEYS, "mlp_bias": "mlp_bias"},
    defaults={
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
    },
    families=("qwen3_custom", "gpt_plus"),
    export_problem=_llama_export_problem,
)


def _has_window(config: Config) -> bool:
    return bool(config.get("use_sliding_window")) and "sliding_window" in config


def _listed_layer_types(config: Config, n_layers: int, other_kind: str = SLIDING) -> tuple[str, ...]:
    kinds = config["layer_types"]
    is_complete = isinstance(kinds, list) and len(kinds) == n_layers
    if not is_complete or any(kind not in (FULL, other_kind) for kind in kinds):
        raise ValueError(f"layer_types must hold {FULL} or {other_kind} for each of the {n_layers} layers.")
    return tuple(kinds)


def _qwen3_layer_types(config: Config, n_layers: int) -> tuple[str, ...]:
    if not _has_window(config):
        return ()
    if "layer_types" in config:
        return _listed_layer_types(config, n_layers)
    first_sliding = config.get("max_window_layers")
    if not isinstance(first_sliding, int):
        raise ValueError(f"max_window_layers must be a whole number, not {show(first_sliding)}.")
    return tuple(FULL if layer < first_sliding else SLIDING for layer in range(n_layers))


QWEN3 = ModelType(
    name="qwen3",
    title="Qwen3",
    architecture="Qwen3ForCausalLM",
    is_nearest=lambda shape: shape.qk_norm,
    keys=_COMMON_KEYS,
    defaults={
        **_QWEN3_DEFAULTS,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_window_layers": 28,
    },
    fixed={"qk_norm": True},
    token_mixers=(FULL, SLIDING),
    read_layer_types=_qwen3_layer_types,
)


QWEN2 = ModelType(
    name="qwen2",
    title="Qwen2",
    architecture="Qwen2ForCausalLM",
    is_nearest=lambda shape: shape.qkv_bias,
    keys={name: key for name, key in _COMMON_KEYS.items() if name != "attention_bias"},
    defaults={key: value for key, value in QWEN3.defaults.items() if key != "head_dim"},
    fixed={"qkv_bias": True},
    families=("qwen3_custom", "gpt_plus"),
    token_mixers=(FULL, SLIDING),
    read_layer_types=_qwen3_layer_types,
)


def _qwen3_moe_layer_types(config: Config, n_layers: int) -> tuple[str, ...]:
    """Transformers reads neither `layer_types` nor `max_window_layers` for this type."""
    return (SLIDING,) if _has_window(config) else ()


def _qwen3_moe_export_problem(shape: Shape) -> str | None:
    if shape.hidden_act != "silu":
        return f"model.hidden_act is {show(shape.hidden_act)}, which its experts would use, and ours do not"
    if len(set(shape.token_mixers)) > 1:
        return "model.layer_types has both kinds of layer, and its Qwen3-MoE has a window in all or in none"
    return None


def _qwen3_moe_import_problem(config: Config) -> str | None:
    if config["hidden_act"] != "silu":
        return f"hidden_act is {show(config['hidden_act'])}, and oellm's experts have only silu."
    for key, needed in {"decoder_sparse_step": 1, "mlp_only_layers": []}.items():
        if config.get(key, needed) != needed:
            return (
                f"{key} = {show(config[key])} asks for dense layers among the experts, "
                "and oellm has experts in every layer or in none."
            )
    return None


QWEN3_MOE = ModelType(
    name="qwen3_moe",
    title="Qwen3-MoE",
    architecture="Qwen3MoeForCausalLM",
    is_nearest=lambda shape: SPARSE in shape.mlps,
    keys={
        **_COMMON_KEYS,
        "moe_num_experts": "num_experts",
        "moe_top_k": "num_experts_per_tok",
        "moe_inter_dim": "moe_intermediate_size",
        "moe_route_norm": "norm_topk_prob",
    },
    defaults={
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
    fixed={
        "qk_norm": True,
        "moe_num_shared_experts": 0,
        "moe_score_func": "softmax",
        "moe_score_before_experts": False,
    },
    token_mixers=(FULL, SLIDING),
    mlp=SPARSE,
    read_layer_types=_qwen3_moe_layer_types,
    export_problem=_qwen3_moe_export_problem,
    import_problem=_qwen3_moe_import_problem,
)

# These types would otherwise pad with an id of their own vocabulary, which a smaller one lacks.
_NO_PADDING = {"pad_token_id": None}


def _smollm3_rope_layers(config: Config) -> tuple[int, ...]:
    """In spite of the name `no_rope_layers`, its 1 means that a layer has RoPE."""
    n_layers = read_value(config, "num_hidden_layers", "n_layers")
    if "no_rope_layers" not in config:
        interval = read_value(config, "no_rope_layer_interval", "n_layers")
        return tuple(int((layer + 1) % interval != 0) for layer in range(n_layers))
    switches = config["no_rope_layers"]
    if not isinstance(switches, list) or len(switches) < n_layers or any(each not in (0, 1) for each in switches):
        raise ValueError(f"no_rope_layers must hold 1 or 0 for each of the {n_layers} layers.")
    return tuple(map(int, switches[:n_layers]))


def _smollm3_layer_types(config: Config, n_layers: int) -> tuple[str, ...]:
    if "layer_types" in config:
        return _listed_layer_types(config, n_layers)
    if not _has_window(config):
        return ()
    return tuple(FULL if has_rope else SLIDING for has_rope in _smollm3_rope_layers(config))


SMOLLM3 = ModelType(
    name="smollm3",
    title="SmolLM3",
    architecture="SmolLM3ForCausalLM",
    is_nearest=lambda shape: bool(shape.rope_layers) or SLIDING in shape.token_mixers,
    keys=LLAMA.keys,
    defaults={
        "vocab_size": 128256,
        "max_position_embeddings": 32768,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
    families=("qwen3_custom", "gpt_plus"),
    token_mixers=(FULL, SLIDING),
    read_layer_types=_smollm3_layer_types,
    other_fields=("rope_layers",),
    read_other_fields=lambda config: {"rope_layers": _smollm3_rope_layers(config)},
    write_other_keys=lambda shape: {"no_rope_layers": list(map(int, shape.has_rope)), **_NO_PADDING},
)

OLMO2 = ModelType(
    name="olmo2",
    title="OLMo 2",
    architecture="Olmo2ForCausalLM",
    is_nearest=lambda shape: shape.norm_position == "after",
    keys=_COMMON_KEYS,
    defaults={**LLAMA.defaults, "vocab_size": 50304, "rms_norm_eps": 1e-5},
    fixed={"norm_position": "after", "qk_norm": True, "qk_norm_span": "all_heads"},
    write_other_keys=lambda shape: _NO_PADDING,
    renamings={
        r"\.attention_output_norm\.": ".post_attention_layernorm.",
        r"\.ffn_output_norm\.": ".post_feedforward_layernorm.",
    },
)
_OLMO3_THETA = 5e5


def _olmo3_layer_types(config: Config, n_layers: int) -> tuple[str, ...]:
    if "layer_types" in config:
        return _listed_layer_types(config, n_layers)
    return tuple(SLIDING if (layer + 1) % 4 else FULL for layer in range(n_layers))


def _read_olmo3_rope(config: Config) -> dict[str, Any]:
    """Each kind of layer has its own `rope_parameters`. The keys `rope_theta` and `rope_scaling` are the full ones'."""
    by_kind = config.get("rope_parameters", {})
    is_by_kind = isinstance(by_kind, dict) and by_kind.keys() <= {FULL, SLIDING}
    if not is_by_kind or not all(isinstance(rope, dict) for rope in by_kind.values()):
        raise ValueError(f"rope_parameters must hold one object for {FULL} and one for {SLIDING}.")
    context = config.get("max_position_embeddings") or OLMO2.defaults["max_position_embeddings"]
    full = {**by_kind.get(FULL, {}), **(config.get("rope_scaling") or {})}
    fields = rope_fields({"rope_theta": config["rope_theta"], "rope_scaling": full}, context)
    if SLIDING not in _olmo3_layer_types(config, config["num_hidden_layers"]):
        return fields
    sliding = rope_fields({"rope_theta": _OLMO3_THETA, "rope_scaling": by_kind.get(SLIDING)}, context)
    if "rope_scaling_type" in sliding:
        raise ValueError(f"rope_parameters scales {SLIDING}, and oellm reads an Olmo 3 that scales only {FULL}.")
    return {**fields, "sliding_rope_theta": sliding["rope_theta"]}


def _write_olmo3_rope(shape: Shape) -> Config:
    """Transformers 5 would give the sliding layers its default base, whatever `rope_theta` says."""
    scaling = rope_scaling_config(shape) or {"rope_type": "default"}
    full = {**scaling, "rope_theta": shape.rope_theta}
    sliding = {"rope_type": "default", "rope_theta": shape.sliding_rope_theta or shape.rope_theta}
    return {"rope_parameters": {FULL: full, SLIDING: sliding}, **_NO_PADDING}


def _olmo3_export_problem(shape: Shape) -> str | None:
    if shape.rope_scaling and shape.sliding_rope_theta is None:
        return "model.sliding_rope_theta is unset, so RoPE is scaled in the sliding layers too, and its Olmo 3's is not"
    return None


OLMO3 = replace(
    OLMO2,
    name="olmo3",
    title="Olmo 3",
    architecture="Olmo3ForCausalLM",
    is_nearest=lambda shape: OLMO2.is_nearest(shape) and SLIDING in shape.token_mixers,
    defaults={**OLMO2.defaults, "rope_theta": _OLMO3_THETA, "sliding_window": 4096},
    token_mixers=(FULL, SLIDING),
    read_layer_types=_olmo3_layer_types,
    other_fields=("sliding_rope_theta",),
    read_other_fields=_read_olmo3_rope,
    write_other_keys=_write_olmo3_rope,
    export_problem=_olmo3_export_problem,
)


def _qwen3_5_layer_types(config: Config, n_layers: int) -> tuple[str, ...]:
    if "layer_types" in config:
        return _listed_layer_types(config, n_layers, LINEAR)
    interval = read_value(config, "full_attention_interval", "n_layers")
    return tuple(LINEAR if (layer + 1) % interval else FULL for layer in range(n_layers))


def _qwen3_5_export_problem(shape: Shape) -> str | None:
    if shape.hidden_act != "silu":
        return f"model.hidden_act is {show(shape.hidden_act)}, which its convolutions would use, and ours do not"
    if FULL not in shape.token_mixers:
        return f"model.layer_types has no {show(FULL)}, without which its Qwen3.5 cannot generate"
    if shape.attn_gate_bias != shape.attention_bias:
        return "model.attn_gate_bias differs from model.attention_bias, and its Qwen3.5 has one key for both"
    return None


def _qwen3_5_import_problem(config: Config) -> str | None:
    if config["hidden_act"] != "silu":
        return f"hidden_act is {show(config['hidden_act'])}, and oellm's {LINEAR} has only silu."
    return None


_LINEAR_SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_QWEN3_5_ATTENTION = {"qk_norm": True, "attn_gate_type": "elementwise_dense"}


def _is_like_qwen3_5(shape: Shape) -> bool:
    has_its_attention = all(getattr(shape, name) == value for name, value in _QWEN3_5_ATTENTION.items())
    return has_its_attention or LINEAR in shape.token_mixers


QWEN3_5 = ModelType(
    name="qwen3_5_text",
    title="Qwen3.5",
    architecture="Qwen3_5ForCausalLM",
    is_nearest=_is_like_qwen3_5,
    keys={
        **_COMMON_KEYS,
        **{name: name for name in _LINEAR_SIZES},
        "partial_rotary_factor": "partial_rotary_factor",
        "attn_gate_bias": "attention_bias",
    },
    defaults={
        **_LINEAR_SIZES,
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
    },
    fixed=_QWEN3_5_ATTENTION,
    token_mixers=(FULL, LINEAR),
    read_layer_types=_qwen3_5_layer_types,
    write_other_keys=lambda shape: {"layer_types": shape.token_mixers},
    renamings={
        r"\.attention\.w_query\.": ".linear_attn.in_proj_qkv.",
        r"\.attention\.query_conv\.": ".linear_attn.conv1d.",
        r"\.attention\.w_gate\.": ".linear_attn.in_proj_z.",
        r"\.attention\.w_beta\.": ".linear_attn.in_proj_b.",
        r"\.attention\.w_dt\.": ".linear_attn.in_proj_a.",
        r"\.attention\.(A_log|dt_bias)$": r".linear_attn.\1",
        r"\.attention\.out_norm\.": ".linear_attn.norm.",
        r"\.attention\.w_out\.": ".linear_attn.out_proj.",
    },
    fusions=(
        Fusion(("attention.w_query.weight", "attention.w_key.weight", "attention.w_value.weight")),
        Fusion(("attention.query_conv.weight", "attention.key_conv.weight", "attention.value_conv.weight")),
        Fusion(("attention.wq.weight", "attention.attn_gate.project.weight"), groups=lambda shape: shape.n_heads),
        Fusion(("attention.wq.bias", "attention.attn_gate.project.bias"), groups=lambda shape: shape.n_heads),
    ),
    gains_around_zero=(r"^norm\.", r"\.(attention|ffn|q|k)_norm\."),  # All but that of the recurrent layers' output.
    export_problem=_qwen3_5_export_problem,
    import_problem=_qwen3_5_import_problem,
)

# The most special comes first: a shape is exported as the first type that is nearest to it.
MODEL_TYPES = {
    model_type.name: model_type for model_type in (QWEN3_MOE, QWEN3_5, OLMO3, OLMO2, QWEN3, QWEN2, SMOLLM3, LLAMA)
}


def nearest_type(shape: Shape) -> ModelType:
    return next(model_type for model_type in MODEL_TYPES.values() if model_type.is_nearest(shape))
