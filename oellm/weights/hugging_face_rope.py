"""RoPE's settings, from and to the config of a Transformers model. Torch-free."""

from __future__ import annotations

from typing import Any

from oellm.config.key import show
from oellm.config.schema import KEYS
from oellm.models.shape import Shape, yarn_gain

_ORIGINAL = "original_max_position_embeddings"
# What each type of scaling reads beside its factor. Our key is `model.rope_<name>`.
_PARAMETERS = {
    "linear": (),
    "dynamic": (_ORIGINAL,),
    "llama3": ("low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": (_ORIGINAL, "beta_fast", "beta_slow", "truncate", "attention_factor"),
}
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True, "attention_factor": None}


def rope_config(shape: Shape, max_length: int) -> dict[str, Any]:
    """Transformers 4 and 5 both read these. Version 4 would skip 5's `rope_parameters`, and take a base of 10,000."""
    scaling = None
    if kind := shape.rope_scaling:
        scaling = {"rope_type": kind, "factor": shape.rope_scaling_factor}
        for name in _PARAMETERS[kind]:
            if (value := getattr(shape, f"rope_{name}")) != _YARN_DEFAULTS.get(name):
                scaling[name] = value
        if kind == "dynamic":  # Its original length has no key of its own.
            max_length = shape.rope_original_max_position_embeddings
            del scaling[_ORIGINAL]
    return {"max_position_embeddings": max_length, "rope_theta": shape.rope_theta, "rope_scaling": scaling}


def rope_settings(config: dict[str, Any], context: int) -> dict[str, Any]:
    """Fields of a `Shape`. `context` is the config's `max_position_embeddings`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ValueError(f"rope_scaling must be an object, not {show(rope)}.")
    values = read_keys({**config, **rope}, {"rope_theta": "rope_theta"})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return values
    if not isinstance(kind, str) or kind not in _PARAMETERS:
        raise ValueError(f"its RoPE is of the type {show(kind)}, and oellm computes {', '.join(_PARAMETERS)}.")
    rope = {name: value for name, value in rope.items() if value is not None}
    rope[_ORIGINAL] = context if kind == "dynamic" else config.get(_ORIGINAL, rope.get(_ORIGINAL, context))
    needed = [name for name in _PARAMETERS[kind] if name in rope or name not in _YARN_DEFAULTS]
    values |= read_keys(rope, {f"rope_{name}": name for name in needed})
    if kind == "yarn":
        rope.setdefault("factor", context / values[f"rope_{_ORIGINAL}"])
    values |= {"rope_scaling_type": kind, **read_keys(rope, {"rope_scaling_factor": "factor"})}
    if kind == "yarn" and "attention_factor" not in rope and rope.get("mscale") and rope.get("mscale_all_dim"):
        weights = rope["mscale"], rope["mscale_all_dim"]
        if not all(isinstance(weight, (int, float)) and weight > 0 for weight in weights):
            raise ValueError(f"mscale and mscale_all_dim must be numbers above 0, not {show(weights)}.")
        above, below = (yarn_gain(values["rope_scaling_factor"], weight) for weight in weights)
        values["rope_attention_factor"] = above / below
    return values


def read_keys(given: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """By our names, each checked as its job key is."""
    values = {}
    for ours, theirs in names.items():
        if given.get(theirs) is None:
            raise ValueError(f"{theirs} is missing.")
        try:
            values[ours] = KEYS[f"model.{ours}"].convert(given[theirs])
        except ValueError as error:
            raise ValueError(f"{theirs} {error}") from None
    return values
