"""Attention for both models. `tensor_parallel` tables are explained in `oellm.parallel.tensor`."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from oellm.models.initial_weights import Normal
from oellm.models.positions import Context, rotate
from oellm.models.shape import Shape
from oellm.parallel.shards import local

# Uncompiled, it would store every score. The option lets selective activation checkpointing see it.
_flex_attention = torch.compile(flex_attention, options={"wrap_inductor_compiled_regions": True})
# On Hopper, cuDNN's takes 56% of the time of torch's FlashAttention. Not every torch prefers it by itself.
_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | BlockMask | None) -> Tensor:
    """All are (rows, length, heads, head_dim). Keys and values may have fewer heads."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    grouped = k.shape[1] < q.shape[1]
    if isinstance(mask, BlockMask):
        attended = _flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
    else:
        # cuDNN plans anew for each length, which only training keeps the same.
        with sdpa_kernel(_KERNELS, set_priority=True) if q.is_cuda and q.requires_grad else contextlib.nullcontext():
            attended = functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, enable_gqa=grouped
            )
    return attended.transpose(1, 2)


class QKNormPlus(nn.Module):
    """Unit queries and keys, with a temperature for each head that grows with the logarithm of the position."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gamma_q = nn.Parameter(torch.empty(shape.n_heads, shape.head_dim))
        self.gamma_k = nn.Parameter(torch.empty(shape.n_kv_heads, shape.head_dim))
        self.scale_alpha = nn.Parameter(torch.empty(shape.n_heads))
        self.scale_beta = nn.Parameter(torch.empty(shape.n_heads))
        self.initial_values = {"gamma_q": 1.0, "gamma_k": 1.0, "scale_alpha": 4.0, "scale_beta": 1.0}
        self.tensor_parallel = dict.fromkeys(self.initial_values, "split")

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        growth = (positions + 2).float().log()[..., None]
        scale = (local(self.scale_alpha) + local(self.scale_beta) * growth) * q.shape[-1] ** 0.5
        unit_q, unit_k = (functional.normalize(t.float(), dim=-1) for t in (q, k))
        return (unit_q * local(self.gamma_q) * scale[..., None]).type_as(q), (unit_k * local(self.gamma_k)).type_as(k)


class AttentionGate(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.reads_values, self.is_sigmoid = shape.attn_gate_input == "xv", shape.attn_gate_activation == "sigmoid"
        inputs, outputs = shape.gate_widths
        first_style = "columns_after_columns" if self.reads_values else "columns"
        self.narrow: nn.Module = nn.Identity()
        self.tensor_parallel = {"project": first_style}
        if shape.attn_gate_type == "elementwise_lowrank":
            self.narrow = nn.Linear(inputs, shape.attn_gate_lowrank_dim, bias=False)
            inputs = shape.attn_gate_lowrank_dim
            self.tensor_parallel = {"narrow": first_style, "project": "columns_after_columns"}
        self.project = nn.Linear(inputs, outputs, bias=shape.attn_gate_bias)
        self.initial_values = {"narrow.weight": Normal(0.01), "project.weight": Normal(0.01)}

    def forward(self, attended: Tensor, x: Tensor, v: Tensor) -> Tensor:
        opening = self.project(self.narrow(v.flatten(2) if self.reads_values else x))
        opening = opening.sigmoid() if self.is_sigmoid else opening.tanh().square()
        return attended * opening.unflatten(-1, (attended.shape[2], -1))


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim, self.is_gpt_plus = shape.head_dim, shape.name == "gpt_plus"
        self.wq = nn.Linear(shape.dim, shape.n_heads * shape.head_dim, bias=shape.attention_bias)
        self.wk = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=shape.attention_bias)
        self.wv = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=shape.attention_bias)
        self.wo = nn.Linear(shape.n_heads * shape.head_dim, shape.dim, bias=shape.attention_bias)
        self.tensor_parallel = {"wq": "columns", "wk": "columns", "wv": "columns", "wo": "rows"}
        self.q_norm: nn.Module = nn.Identity()
        self.k_norm: nn.Module = nn.Identity()
        if shape.qk_norm or shape.qk_norm_type == "RMSNorm":
            self.q_norm, self.k_norm = (nn.RMSNorm(shape.head_dim, shape.norm_eps) for _ in range(2))
            self.tensor_parallel |= {"q_norm": "copied", "k_norm": "copied"}
        self.qk_norm = QKNormPlus(shape) if shape.qk_norm_type == "QKNormPlus" else None
        self.attn_gate = AttentionGate(shape) if shape.attn_gate_type != "none" else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = (w(x).unflatten(-1, (-1, self.head_dim)) for w in (self.wq, self.wk, self.wv))
        if self.is_gpt_plus:
            q, k = (rotate(t, context.rope, neighbours=True) for t in (q, k))
            q, k = self.qk_norm(q, k, context.positions) if self.qk_norm else (self.q_norm(q), self.k_norm(k))
        else:
            q, k = rotate(self.q_norm(q), context.rope), rotate(self.k_norm(k), context.rope)
        keys, values = (k, v) if context.cache is None else context.cache.extend(self, k, v)
        attended = attend(q, keys, values, context.mask)
        if self.attn_gate is not None:
            attended = self.attn_gate(attended, x, v)
        return self.wo(attended.flatten(2))
