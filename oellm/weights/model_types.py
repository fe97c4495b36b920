"""The Transformers model types that oellm reads and writes, one entry each. Torch-free.

To add a type, add an entry to `MODEL_TYPES`. `hugging_face.py` does the rest, and refuses to export whatever the
entry does not claim.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from oellm.config.key import show
from oellm.models.shape import DENSE, FULL, SLIDING, SPARSE, Shape
from oellm.weights.config_values import Config


def _no_objection(_: object) -> None:
    return None


@dataclass(frozen=True)
class Fusion:
    """Parameters of a block whose rows Transformers holds in one tensor. It is named after the first."""

    parts: tuple[str, ...]  # Our names, within the block.
    # The rows lie in so many groups, such as one for each head. Each group has its share of every part in turn.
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
    # How its tensors differ from Llama's. They are found by `is_nearest` on import too.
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


def _qwen3_layer_types(config: Config, n_layers: int) -> tuple[str, ...]:
    if not _has_window(config):
        return ()
    if "layer_types" in config:
        kinds = config["layer_types"]
        is_complete = isinstance(kinds, list) and len(kinds) == n_layers
        if not is_complete or any(kind not in (FULL, SLIDING) for kind in kinds):
            raise ValueError(f"layer_types must hold {FULL} or {SLIDING} for each of the {n_layers} layers.")
        return tuple(kinds)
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

# The most special comes first: a shape is exported as the first type that is nearest to it.
MODEL_TYPES = {model_type.name: model_type for model_type in (QWEN3_MOE, QWEN3, LLAMA)}


def nearest_type(shape: Shape) -> ModelType:
    return next(model_type for model_type in MODEL_TYPES.values() if model_type.is_nearest(shape))
