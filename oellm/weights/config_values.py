"""Values in the `config.json` of a Transformers model: single keys, and RoPE's settings. Torch-free.

A config that cannot be read raises ValueError, with a sentence that names the key.
"""

from __future__ import annotations

from typing import Any

from oellm.config.key import show
from oellm.config.schema import KEYS
from oellm.models.shape import Shape, yarn_gain

Config = dict[str, Any]

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# What each type of RoPE scaling reads beside its factor. Our field is `rope_<name>`.
ROPE_SCALINGS = {
    "linear": (),
    "dynamic": (_ORIGINAL_LENGTH,),
    "llama3": ("low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH),
    "yarn": (_ORIGINAL_LENGTH, "beta_fast", "beta_slow", "truncate", "attention_factor"),
}
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True, "attention_factor": None}
# The fields of `Shape` that `rope_config` writes wherever they have an effect.
ROPE_FIELDS = {
    "rope_theta",
    "rope_scaling_type",
    "rope_scaling_factor",
    *(f"rope_{name}" for names in ROPE_SCALINGS.values() for name in names),
}


def read_value(config: Config, key: str, field: str) -> Any:
    """Return the config's `key`, checked as the job key `model.<field>` is."""
    if config.get(key) is None:
        raise ValueError(f"{key} is missing.")
    try:
        return KEYS[f"model.{field}"].convert(config[key])
    except ValueError as error:
        raise ValueError(f"{key} {error}") from None


def without_nulls(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def text_config(config: Config) -> Config:
    """Return the config of the text model inside a multimodal Qwen3.5, and any other config as it is."""
    inner = config.get("text_config")
    if config.get("model_type") != "qwen3_5" or not isinstance(inner, dict):
        return config
    of_whole_model = {key: config[key] for key in ("tie_word_embeddings", "quantization_config") if config.get(key)}
    return {**inner, **of_whole_model, "model_type": "qwen3_5_text"}


def rope_config(shape: Shape, max_length: int) -> Config:
    """Return keys that Transformers 4 and 5 both read. Version 4 would ignore the `rope_parameters` of version 5."""
    if shape.rope_scaling == "dynamic":  # Its original length has no key of its own.
        max_length = shape.rope_original_max_position_embeddings
    scaling = rope_scaling_config(shape)
    return {"max_position_embeddings": max_length, "rope_theta": shape.rope_theta, "rope_scaling": scaling}


def rope_scaling_config(shape: Shape) -> Config | None:
    kind = shape.rope_scaling
    if not kind:
        return None
    scaling = {"rope_type": kind, "factor": shape.rope_scaling_factor}
    for name in ROPE_SCALINGS[kind]:
        value = getattr(shape, f"rope_{name}")
        if value != _YARN_DEFAULTS.get(name):
            scaling[name] = value
    if kind == "dynamic":
        del scaling[_ORIGINAL_LENGTH]
    return scaling


def rope_fields(config: Config, context: int) -> dict[str, Any]:
    """Return RoPE's fields of a `Shape`. `context` is the config's `max_position_embeddings`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ValueError(f"rope_scaling must be an object, not {show(rope)}.")
    fields = {"rope_theta": read_value({**config, **rope}, "rope_theta", "rope_theta")}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return fields
    if not isinstance(kind, str) or kind not in ROPE_SCALINGS:
        raise ValueError(f"its RoPE is of the type {show(kind)}, and oellm computes {', '.join(ROPE_SCALINGS)}.")

    rope = without_nulls(rope)
    if kind == "dynamic":
        rope[_ORIGINAL_LENGTH] = context
    else:
        rope[_ORIGINAL_LENGTH] = config.get(_ORIGINAL_LENGTH, rope.get(_ORIGINAL_LENGTH, context))
    for name in ROPE_SCALINGS[kind]:
        if name in rope or name not in _YARN_DEFAULTS:
            fields[f"rope_{name}"] = read_value(rope, name, f"rope_{name}")
    if kind == "yarn":
        rope.setdefault("factor", context / fields[f"rope_{_ORIGINAL_LENGTH}"])
    fields["rope_scaling_type"] = kind
    fields["rope_scaling_factor"] = read_value(rope, "factor", "rope_scaling_factor")
    if kind == "yarn" and "attention_factor" not in rope and rope.get("mscale") and rope.get("mscale_all_dim"):
        fields["rope_attention_factor"] = _mscale_gain(rope, fields["rope_scaling_factor"])
    return fields


def _mscale_gain(rope: Config, factor: float) -> float:
    """Return YaRN's attention factor, where a config gives it as two weights, as DeepSeek's do."""
    weights = [rope["mscale"], rope["mscale_all_dim"]]
    if not all(isinstance(weight, (int, float)) and weight > 0 for weight in weights):
        raise ValueError(f"mscale and mscale_all_dim must be numbers above 0, not {show(weights)}.")
    return yarn_gain(factor, rope["mscale"]) / yarn_gain(factor, rope["mscale_all_dim"])
