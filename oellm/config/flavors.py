"""Named model shapes, and the job keys that override them."""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Any, NamedTuple

from oellm.config.idle import settle_idle_key
from oellm.config.job import Job
from oellm.config.key import show, spelt_as
from oellm.config.schema import GPT_PLUS_KEYS, KEYS, LLAMA3_ROPE_KEYS
from oellm.config.wired import QWEN3_DEFAULTS
from oellm.errors import suggestion
from oellm.models.shape import DENSE, FULL, SLIDING, SPARSE, Shape

SHAPE_KEYS = tuple(field.name for field in fields(Shape))
_MOE_KEYS = tuple(name for name in SHAPE_KEYS if name.startswith("moe_") and name != "moe_enabled")
_GATE_KEYS = tuple(name for name in SHAPE_KEYS if name.startswith("attn_gate_") and name != "attn_gate_type")
_LLAMA3_KEYS = ("rope_low_freq_factor", "rope_high_freq_factor")
_YARN_KEYS = ("rope_beta_slow", "rope_beta_fast", "rope_truncate", "rope_attention_factor")
_FACTOR, _ORIGINAL_LENGTH = "rope_scaling_factor", "rope_original_max_position_embeddings"
_OWN_KEYS = {
    "qwen3_custom": ("qk_norm", "moe_enabled", *_MOE_KEYS),
    "gpt_plus": tuple(key.removeprefix("model.") for key in GPT_PLUS_KEYS),
}
TITAN_BIAS_RATE = 1e-3  # How both TorchTitan and Titan-OELLM balance experts.
# By depth, the matrices of width x width and of width x dim, as Titan-OELLM counts them: for four SiLU layers one more.
_MLP_MATRICES = {"swiglu": {3: (2, 3), 4: (4, 3)}, "silu": {2: (0, 2), 3: (1, 2), 4: (2, 3)}}
_TIED = {"enable_weight_tying": True}


def _qwen3(*sizes: int, **others: Any) -> dict[str, Any]:
    names = ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "hidden_dim")
    common = {"vocab_size": 151936, "rope_theta": 1e6, "norm_eps": 1e-6, "qk_norm": True}
    return {**common, **dict(zip(names, sizes)), **others}


def _experts(number: int, width: int) -> dict[str, Any]:
    routing = {"moe_top_k": 8, "moe_score_func": "softmax", "moe_route_norm": True, "moe_score_before_experts": False}
    sizes = {"moe_num_experts": number, "moe_inter_dim": width, "moe_num_shared_experts": 0}
    return {"moe_enabled": True, **sizes, **routing}


def _gpt_plus(*sizes: int, multiple: int = 128, **others: Any) -> dict[str, Any]:
    common = {"vocab_size": 50432, "rope_theta": 5e5, "norm_eps": 1e-5, "multiple": multiple}
    switches = {name: KEYS[f"model.{name}"].default for name in _OWN_KEYS["gpt_plus"]}
    return {**common, **switches, **dict(zip(("dim", "n_layers", "n_heads", "n_kv_heads"), sizes)), **others}


FLAVORS = {
    "qwen3_custom": {
        # Titan-OELLM's names, at the shapes that it declares. From 1.7B up they are not Qwen's published shapes.
        "debugmodel": _qwen3(128, 2, 2, 2, 64, 512, rope_theta=1e4),
        "125M": _qwen3(512, 18, 4, 4, 128, 2048),
        "125M768": _qwen3(768, 12, 12, 6, 64, 3072, rope_theta=5e5, **_TIED),
        "130Msci": _qwen3(576, 18, 9, 9, 64, 2304, rope_theta=5e5, vocab_size=50432, **_TIED),
        "0.5B": _qwen3(896, 24, 14, 2, 64, 4864),
        "0.6B": _qwen3(1024, 28, 16, 8, 128, 3072),
        "1.7B": _qwen3(1536, 28, 12, 2, 128, 8960),
        "1.7Bsci": _qwen3(2048, 24, 32, 32, 64, 8192),
        "4B": _qwen3(2560, 36, 20, 4, 128, 13824),
        "8B": _qwen3(3584, 36, 28, 4, 128, 18944),
        "14B": _qwen3(5120, 40, 40, 8, 128, 13824),
        "32B": _qwen3(5120, 64, 40, 8, 128, 27648),
        "debugmodel_moe": _qwen3(256, 8, 16, 8, 128, 1024, vocab_size=50432, **_experts(64, 512)),
        "600M-A60M": _qwen3(512, 16, 8, 4, 128, 2048, **_experts(32, 512)),
        "30BA3B": _qwen3(2048, 48, 32, 4, 128, 6144, **_experts(128, 768)),
        "235BA22B": _qwen3(4096, 94, 64, 4, 128, 12288, rope_theta=5e6, **_experts(128, 1536)),
        # As published.
        "Qwen3-0.6B": _qwen3(1024, 28, 16, 8, 128, 3072, **_TIED),
        "Qwen3-1.7B": _qwen3(2048, 28, 16, 8, 128, 6144, **_TIED),
        "Qwen3-4B": _qwen3(2560, 36, 32, 8, 128, 9728, **_TIED),
        "Qwen3-8B": _qwen3(4096, 36, 32, 8, 128, 12288),
        "Qwen3-14B": _qwen3(5120, 40, 40, 8, 128, 17408),
        "Qwen3-32B": _qwen3(5120, 64, 64, 8, 128, 25600),
        "Qwen3-30B-A3B": _qwen3(2048, 48, 32, 4, 128, 6144, **_experts(128, 768)),
        "Qwen3-235B-A22B": _qwen3(4096, 94, 64, 4, 128, 12288, **_experts(128, 1536)),
    },
    "gpt_plus": {
        "debugmodel": _gpt_plus(128, 6, 8, multiple=256),
        "debugmodel_flex_attn": _gpt_plus(128, 6, 8, multiple=256, attn_mask_type="block_causal"),
        "ref130M": _gpt_plus(512, 22, 4, **_TIED),
        "cc50M": _gpt_plus(256, 16, 2, **_TIED),
        "cc150M": _gpt_plus(512, 20, 4, **_TIED),
        "cc330M": _gpt_plus(769, 24, 6, **_TIED),  # Titan-OELLM declares 769.
        "cc600M": _gpt_plus(1024, 28, 8, **_TIED),
        "cc950M": _gpt_plus(1280, 30, 10, **_TIED),
        "cc1.4B": _gpt_plus(1536, 32, 12, **_TIED),
        "cc2B": _gpt_plus(1792, 34, 14, **_TIED),
        "125M": _gpt_plus(512, 18, 4),
        "0.25B": _gpt_plus(768, 18, 6),
        "0.5B": _gpt_plus(1024, 24, 8),
        "1B": _gpt_plus(1280, 36, 10),
        "1.8B": _gpt_plus(2048, 26, 16, 8),
        "8B": _gpt_plus(4096, 32, 32, 8, multiple=1024),
        "70B": _gpt_plus(8192, 80, 64, 8, multiple=4096),
        "405B": _gpt_plus(16384, 126, 128, 8, multiple=4096),
    },
}


def flavor_shape(name: str, flavor: str, **overrides: Any) -> Shape:
    values = {**FLAVORS[name][flavor], **overrides}
    if name == "gpt_plus":
        width = _mlp_width(values["dim"], values.pop("multiple"), values["mlp_layers"], values["mlp_activation"])
        derived = {"n_kv_heads": values["n_heads"], "head_dim": values["dim"] // values["n_heads"], "hidden_dim": width}
        values = {**derived, **values}
    if values.get("moe_bias_rate"):
        values.setdefault("moe_aux_loss_coeff", 0.0)
    values["layer_types"] = tuple(spelt_as(kind, (FULL, SLIDING)) for kind in values.get("layer_types", ()))
    values["mlp_layer_types"] = tuple(spelt_as(kind, (DENSE, SPARSE)) for kind in values.get("mlp_layer_types", ()))
    return Shape(name, **values)


def _mlp_width(dim: int, multiple: int, layers: int, activation: str) -> int:
    """The width at which an MLP has about the parameters of a two-layer SwiGLU of width 4 * dim."""
    plain = math.ceil(4 * dim / multiple) * multiple
    if (layers, activation) == (2, "swiglu"):
        return plain
    inner, outer = _MLP_MATRICES[activation][layers]
    a, b, c = inner, outer * dim, 3 * dim * plain  # a * width**2 + b * width = c
    width = int((math.sqrt(b * b + 4 * a * c) - b) / (2 * a) if a else c / b)
    multiple = 128 if dim > 2048 else 64
    return math.ceil(width / multiple) * multiple


def resolve_shape(job: Job, tokenizer_vocab_size: int) -> Shape:
    """The flavor under the keys that the user wrote. Fills the other shape keys of `job` in."""
    name, flavor = job["model.name"], _settle_flavor(job)
    (other,) = FLAVORS.keys() - {name}
    foreign = _keys_of_other_model(name, job["model.rope_scaling_type"])
    for key in foreign:
        _refuse_key_of(other, job, f"model.{key}")
    _settle_scaling(job, foreign)
    own = [key for key in SHAPE_KEYS if key != "name" and key not in foreign]
    given = {key: job[f"model.{key}"] for key in own if job[f"model.{key}"] is not None}
    given["vocab_size"] = _vocab_size(job, tokenizer_vocab_size)
    shape = flavor_shape(name, flavor, **given)
    if shape.moe_enabled:
        shape = flavor_shape(name, flavor, **{**given, **_routing_defaults(job, shape)})
    _check(job, shape)

    for idle in _idle_groups(shape):
        for key in idle.keys:
            if key in own:
                own.remove(key)
                _clear_idle_key(job, f"model.{key}", idle)
    for key in own:
        job[f"model.{key}"] = shape.setting(key)
    return shape


def _keys_of_other_model(name: str, rope_scaling_type: str | None) -> list[str]:
    (other,) = FLAVORS.keys() - {name}
    shared = LLAMA3_ROPE_KEYS if rope_scaling_type else ()
    return [key for key in _OWN_KEYS[other] if f"model.{key}" not in shared]


def _settle_flavor(job: Job) -> str:
    name = job["model.name"]
    flavor = spelt_as(job["model.flavor"], FLAVORS[name])
    if flavor not in FLAVORS[name]:
        known, hint = ", ".join(FLAVORS[name]), suggestion(flavor, FLAVORS[name])
        raise job.error("model.flavor", f'must be one of {known} for {name}, not "{flavor}".{hint}')
    job["model.flavor"] = flavor
    return flavor


def _refuse_key_of(other: str, job: Job, key: str) -> None:
    """A key of the other architecture asks for something, at whichever value."""
    if not job.wrote(key) or job[key] is None or _is_only_listed(job, key):
        return
    problem = f"is a key of {other}, not of {job['model.name']}. Remove it."
    if key in LLAMA3_ROPE_KEYS:
        problem = f"is a key of {other}, and of {job['model.name']} only beside model.rope_scaling_type."
        problem += " Set that, or remove the key."
    if not job.has_begun:
        raise job.error(key, problem)
    job.warn(key, problem)


def _settle_scaling(job: Job, foreign: list[str]) -> None:
    """The defaults of the factor and the original length are Llama 3's, and would be a guess for another type."""
    if job.has_begun:
        return
    kind = job["model.rope_scaling_type"]
    needs = {"yarn": (_FACTOR, _ORIGINAL_LENGTH), "dynamic": (_FACTOR, _ORIGINAL_LENGTH), "linear": (_FACTOR,)}
    if job.wrote("model.rope_scaling_type") and kind != job.stored.get("model.rope_scaling_type"):
        for key in (f"model.{name}" for name in needs.get(kind, ())):
            if not job.wrote(key) and job[key] == KEYS[key].default:
                raise job.error("model.rope_scaling_type", f"= {show(kind)} needs {key}. Set it too.")
    for key in LLAMA3_ROPE_KEYS:
        if key.removeprefix("model.") in foreign:  # A branch may have given up its parent's scaling.
            job[key] = KEYS[key].default


def _is_only_listed(job: Job, key: str) -> bool:
    """A run's config.toml and Titan-OELLM's files list keys at their defaults, whether they apply or not."""
    lists_keys = (job.is_resolved or job.is_titan_oellms) and not job.is_flag(key)
    return lists_keys and job[key] in (KEYS[key].default, QWEN3_DEFAULTS.get(key.removeprefix("model.")))


def _vocab_size(job: Job, tokenizer_vocab_size: int) -> int:
    key = "model.vocab_size"
    if job[key] is None:
        return tokenizer_vocab_size
    if not job.is_open(key) or not (job.is_titan_oellms or job.is_stock):
        return job[key]
    # The value is that project's default, unless weights have brought their own. A larger tokenizer crashes there.
    if job["checkpoint.initial_load_path"]:
        return job.stored.get(key, job[key])
    return max(job[key], tokenizer_vocab_size)


def _routing_defaults(job: Job, shape: Shape) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    # Normalised, a single expert's weight is always 1, so the loss cannot train the router.
    is_newly_single = job["model.moe_route_norm"] is None or job.stored.get("model.moe_top_k", 1) != 1
    if shape.moe_top_k == 1 and is_newly_single and not job.wrote("model.moe_route_norm"):
        defaults["moe_route_norm"] = False
    is_balance_open = job.is_open("model.moe_bias_rate") and job.is_open("model.moe_aux_loss_coeff")
    if is_balance_open and (job.is_titan_oellms or job.is_stock):
        # The bias is among the weights, so a branch has one only if its parent has.
        defaults["moe_bias_rate"] = job.stored.get("model.moe_bias_rate", TITAN_BIAS_RATE) or 0.0
    return defaults


class _Idle(NamedTuple):
    keys: tuple[str, ...]
    switch: str  # The key that decides whether they count.
    reason: str


def _idle_groups(shape: Shape) -> list[_Idle]:
    groups = []
    if set(shape.mlps) == {SPARSE}:
        groups.append(_Idle(("hidden_dim",), "moe_inter_dim", "on experts, whose width is model.moe_inter_dim"))
    if not shape.moe_enabled:
        groups.append(_Idle(_MOE_KEYS, "moe_enabled", "on a model without experts"))
    if shape.attn_gate_type == "none":
        groups.append(_Idle(_GATE_KEYS, "attn_gate_type", "without an attention gate"))
    elif shape.attn_gate_type != "elementwise_lowrank":
        groups.append(_Idle(("attn_gate_lowrank_dim",), "attn_gate_type", "on a full-rank gate"))
    if SLIDING not in shape.token_mixers:
        groups.append(_Idle(("sliding_window",), "layer_types", f"without a {SLIDING} layer"))
    if shape.rope_scaling is None:
        keys: tuple[str, ...] = (*_LLAMA3_KEYS, _ORIGINAL_LENGTH)
        groups.append(_Idle(keys, "rope_scaling_factor", "while model.rope_scaling_factor is 1"))
    elif shape.rope_scaling != "llama3":
        keys = (*_LLAMA3_KEYS, _ORIGINAL_LENGTH) if shape.rope_scaling == "linear" else _LLAMA3_KEYS
        groups.append(_Idle(keys, "rope_scaling_type", f"on {shape.rope_scaling} RoPE scaling"))
    if shape.rope_scaling != "yarn":
        groups.append(_Idle(_YARN_KEYS, "rope_scaling_type", "without YaRN"))
    return groups


def _clear_idle_key(job: Job, key: str, idle: _Idle) -> None:
    if key == "model.hidden_dim" and job.wrote("model.moe_enabled"):  # The job has replaced its MLP on purpose.
        idle = idle._replace(switch="moe_enabled")
    if not _is_only_listed(job, key):
        settle_idle_key(job, key, [f"model.{idle.switch}"], idle.reason)
    job[key] = KEYS[key].default


def idle_keys(shape: Shape) -> set[str]:
    """The fields that do not count in this shape."""
    foreign = _keys_of_other_model(shape.name, shape.rope_scaling_type)
    return {*foreign, *(key for idle in _idle_groups(shape) for key in idle.keys)}


def _check(job: Job, shape: Shape) -> None:
    if shape.n_heads % shape.n_kv_heads:
        raise job.error(
            "model.n_heads", f"= {shape.n_heads} must be a multiple of model.n_kv_heads = {shape.n_kv_heads}."
        )
    if shape.head_dim % 2 or not shape.head_dim:
        raise job.error("model.head_dim", f"= {shape.head_dim} must be even and above 0: RoPE rotates pairs.")
    if shape.rope_high_freq_factor <= shape.rope_low_freq_factor:
        raise job.error("model.rope_high_freq_factor", "must be above model.rope_low_freq_factor.")
    if shape.rope_scaling == "yarn" and shape.rope_theta <= 1:
        raise job.error("model.rope_theta", "must be above 1 for YaRN.")
    if shape.rope_scaling == "dynamic" and shape.head_dim == 2:
        raise job.error("model.head_dim", "must be above 2 for dynamic RoPE scaling.")
    for key, pattern in (("model.layer_types", shape.layer_types), ("model.mlp_layer_types", shape.mlp_layer_types)):
        if set(pattern) != set(pattern[: shape.n_layers]) and not job.has_begun:
            raise job.error(key, f"names a layer that none of the {shape.n_layers} block(s) gets.")
    if shape.moe_enabled != (SPARSE in shape.mlps):
        raise job.error("model.mlp_layer_types", f"must give a block {SPARSE} exactly if model.moe_enabled is true.")
    if not shape.moe_enabled:
        return
    for key in ("model.mlp_bias", "model.hidden_act"):
        if job[key] != KEYS[key].default:
            raise job.error(key, "cannot be set for experts, which have SiLU and no biases. Remove the key.")
    if shape.moe_top_k > shape.moe_num_experts:
        raise job.error(
            "model.moe_top_k", f"= {shape.moe_top_k} must be at most model.moe_num_experts = {shape.moe_num_experts}."
        )
    if shape.moe_top_k == 1 and shape.moe_route_norm:
        job.warn("model.moe_route_norm", "gives a single expert the weight 1, so the loss cannot train the router.")
