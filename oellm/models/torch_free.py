"""`Decoder.describe` without torch, for login nodes. One test holds it to the modules.

A kind of layer need not be listed here. A job that uses any other is described by building its model, with torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from .description import BlockInfo, Cost, ModelDescription, ParameterInfo, Role, residual_cost
from .shape import DELTA_RULE_CHUNK, DENSE, FULL, LINEAR, SLIDING, SPARSE, Shape

Parameters = dict[str, ParameterInfo]


def can_describe(shape: Shape) -> bool:
    return _LAYERS.keys() >= {*shape.token_mixers, *shape.mlps}


def with_known_layers(shape: Shape) -> Shape:
    """The nearest shape that can be described: full attention and a dense MLP stand in for other layers."""
    token_mixers = tuple(kind if kind in _LAYERS else FULL for kind in shape.layer_types)
    mlps = tuple(kind if kind in _LAYERS else DENSE for kind in shape.mlp_layer_types)
    return replace(shape, layer_types=token_mixers, mlp_layer_types=mlps)


def describe(shape: Shape, seq_len: int = 1) -> ModelDescription:
    """The model of this shape. Only its FLOPs depend on `seq_len`."""
    table = (shape.vocab_size, shape.dim)
    gain = ParameterInfo((shape.dim,), Role.GAIN)
    parameters = {"tok_embeddings.weight": ParameterInfo(table, Role.EMBEDDING)}
    blocks = []
    for number, (token_mixer, mlp) in enumerate(zip(shape.token_mixers, shape.mlps)):
        mixer_parameters, mixer_cost = _LAYERS[token_mixer](shape, seq_len)
        mlp_parameters, mlp_cost = _LAYERS[mlp](shape, seq_len)
        in_block = {**mixer_parameters, **mlp_parameters, **dict.fromkeys(_gains_of_a_block(shape), gain)}
        parameters |= {f"layers.{number}.{name}": parameter for name, parameter in in_block.items()}
        blocks.append(BlockInfo((residual_cost(shape), mixer_cost, mlp_cost), compiles_whole=mlp != SPARSE))
    parameters["norm.weight"] = gain
    if not shape.enable_weight_tying:
        parameters["output.weight"] = ParameterInfo(table, Role.HEAD)
    return ModelDescription(shape, parameters, tuple(blocks))


def _gains_of_a_block(shape: Shape) -> list[str]:
    names = []
    if shape.has_norms_before:
        names += ["attention_norm.weight", "ffn_norm.weight"]
    if shape.has_norms_after:
        names += ["attention_output_norm.weight", "ffn_output_norm.weight"]
    return names


def _linear(name: str, inputs: int, outputs: int, bias: bool, role: Role = Role.MATRIX) -> Parameters:
    parameters = {f"{name}.weight": ParameterInfo((outputs, inputs), role)}
    if bias:
        parameters[f"{name}.bias"] = ParameterInfo((outputs,), Role.BIAS)
    return parameters


def _attention(shape: Shape, seq_len: int) -> tuple[Parameters, Cost]:
    bias = shape.has_qkv_bias
    parameters = _linear("attention.wq", shape.dim, shape.query_width, bias)
    parameters |= _linear("attention.wo", shape.query_width, shape.dim, shape.attention_bias, Role.BRANCH_OUTPUT)
    parameters |= _linear("attention.wk", shape.dim, shape.key_width, bias)
    parameters |= _linear("attention.wv", shape.dim, shape.key_width, bias)
    gains = _query_and_key_gains(shape)
    parameters |= {f"attention.{name}": ParameterInfo(size, Role.GAIN) for name, size in gains.items()}

    kept = 2 * (shape.query_width + shape.key_width)
    in_float32 = kept if gains else 0
    if shape.attn_gate_type != "none":
        width = shape.attn_gate_input_width
        if shape.attn_gate_type == "elementwise_lowrank":
            parameters |= _linear("attention.attn_gate.narrow", width, shape.attn_gate_lowrank_dim, False, Role.GATE)
            width = shape.attn_gate_lowrank_dim
        outputs = shape.attn_gate_output_width
        parameters |= _linear("attention.attn_gate.project", width, outputs, shape.attn_gate_bias, Role.GATE)
        kept += shape.query_width + outputs
    cost = Cost(
        mixing_flops=12 * shape.query_width * seq_len,
        kept=kept,
        kept_uncompiled_float32=in_float32,
        kept_by_op=2 * shape.query_width + shape.key_width,
    )
    return parameters, cost


def _query_and_key_gains(shape: Shape) -> dict[str, tuple[int, ...]]:
    if shape.normalizes_across_heads:
        return {"q_norm.weight": (shape.query_width,), "k_norm.weight": (shape.key_width,)}
    if shape.qk_norm or shape.qk_norm_type == "RMSNorm":
        return {"q_norm.weight": (shape.head_dim,), "k_norm.weight": (shape.head_dim,)}
    if shape.qk_norm_type == "QKNormPlus":
        return {
            "qk_norm.gamma_q": (shape.n_heads, shape.head_dim),
            "qk_norm.gamma_k": (shape.n_kv_heads, shape.head_dim),
            "qk_norm.scale_alpha": (shape.n_heads,),
            "qk_norm.scale_beta": (shape.n_heads,),
        }
    return {}


def _sliding_attention(shape: Shape, seq_len: int) -> tuple[Parameters, Cost]:
    return _attention(shape, min(seq_len, shape.sliding_window))


def _linear_attention(shape: Shape, seq_len: int) -> tuple[Parameters, Cost]:
    heads = shape.linear_num_value_heads
    parameters = _linear("attention.w_out", shape.linear_value_width, shape.dim, False, Role.BRANCH_OUTPUT)
    parameters |= _linear("attention.w_gate", shape.dim, shape.linear_value_width, False)
    parameters |= _linear("attention.w_beta", shape.dim, heads, False, Role.GATE)
    parameters |= _linear("attention.w_dt", shape.dim, heads, False, Role.GATE)
    widths = {"query": shape.linear_key_width, "key": shape.linear_key_width, "value": shape.linear_value_width}
    for name, width in widths.items():
        parameters |= _linear(f"attention.w_{name}", shape.dim, width, False)
        taps = (width, 1, shape.linear_conv_kernel_dim)
        parameters[f"attention.{name}_conv.weight"] = ParameterInfo(taps, Role.CONVOLUTION)
    parameters["attention.dt_bias"] = ParameterInfo((heads,), Role.VECTOR)
    parameters["attention.A_log"] = ParameterInfo((heads,), Role.VECTOR)
    parameters["attention.out_norm.weight"] = ParameterInfo((shape.linear_value_head_dim,), Role.GAIN)
    return parameters, linear_attention_cost(shape, seq_len)


def linear_attention_cost(shape: Shape, seq_len: int) -> Cost:
    heads = shape.linear_num_value_heads
    key_dim = shape.linear_key_head_dim
    value_dim = shape.linear_value_head_dim
    chunk = min(seq_len, DELTA_RULE_CHUNK)
    # A head has three matmuls with its state. Within a chunk it has three of the keys' width and two of the values'.
    forward_flops = 2 * heads * (3 * key_dim * value_dim + chunk * (3 * key_dim + 2 * value_dim))
    # What the plain form's backward pass holds for a head, in float32. The kernels need less.
    working = 13 * chunk + 8 * key_dim + 6 * value_dim + 3 * key_dim * value_dim // chunk

    values = shape.linear_value_width
    convolved = 2 * shape.linear_key_width + values
    return Cost(
        mixing_flops=3 * forward_flops,
        kept=convolved + 2 * values + heads * chunk,  # The projections, the rule's output, and the kernels' solution.
        kept_uncompiled=convolved + 3 * values,
        kept_uncompiled_float32=2 * convolved,
        kept_by_op=convolved,
        gradients=2 * heads * working,  # In values of bf16.
    )


def _dense(shape: Shape, seq_len: int) -> tuple[Parameters, Cost]:
    width = shape.hidden_dim
    branches = ("w1", "w3") if shape.mlp_activation == "swiglu" else ("w1",)
    parameters = _linear("feed_forward.w2", width, shape.dim, shape.mlp_bias, Role.BRANCH_OUTPUT)
    for branch in branches:
        parameters |= _linear(f"feed_forward.{branch}", shape.dim, width, shape.mlp_bias)
        for inner in range(shape.mlp_layers - 2):
            parameters |= _linear(f"feed_forward.inner.{inner}.{branch}", width, width, shape.mlp_bias)
    results = len(branches) * (shape.mlp_layers - 1) * width
    return parameters, Cost(kept=results, kept_uncompiled=results, kept_by_op=width + shape.dim, gradients=2 * width)


def _sparse(shape: Shape, seq_len: int) -> tuple[Parameters, Cost]:
    experts = shape.moe_num_experts
    parameters = _linear("moe.router.gate", shape.dim, experts, False, Role.GATE)
    parameters["moe.experts.w2"] = ParameterInfo((experts, shape.dim, shape.moe_inter_dim), Role.EXPERT)
    parameters["moe.experts.w1"] = ParameterInfo((experts, shape.moe_inter_dim, shape.dim), Role.EXPERT)
    parameters["moe.experts.w3"] = parameters["moe.experts.w1"]
    shared = shape.moe_inter_dim * shape.moe_num_shared_experts
    if shared:
        parameters |= _linear("moe.shared_experts.w2", shared, shape.dim, False, Role.BRANCH_OUTPUT)
        parameters |= _linear("moe.shared_experts.w1", shape.dim, shared, False)
        parameters |= _linear("moe.shared_experts.w3", shape.dim, shared, False)
    active = shape.moe_inter_dim * shape.moe_top_k + shared
    cost = Cost(
        kept_uncompiled=4 * active + shape.moe_top_k * shape.dim,
        kept_uncompiled_float32=shape.moe_top_k * shape.dim + 3 * experts,
        kept_by_op=active + shape.dim,
        gradients=2 * active,
    )
    return parameters, cost


_LAYERS: dict[str, Callable[[Shape, int], tuple[Parameters, Cost]]] = {
    FULL: _attention,
    SLIDING: _sliding_attention,
    LINEAR: _linear_attention,
    DENSE: _dense,
    SPARSE: _sparse,
}
