"""The gated delta rule in plain torch, a chunk of tokens at a time. It runs on any device.

Each head has a state S of (key_dim, value_dim). A token lets it decay, corrects what it holds for the token's key,
and reads it:

    S = exp(log_decay) S
    S = S + beta k (v - Sᵀk)ᵀ
    output = Sᵀq

q and k are (batch, length, key heads, key_dim), v is (batch, length, heads, value_dim), and log_decay and beta are
(batch, length, heads). Neighbouring heads share a key head. A log_decay of minus infinity empties the state.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .shape import DELTA_RULE_CHUNK

# Operators have one name in a process, and an exported model's copy of this folder must not replace ours.
OPERATORS = re.sub(r"\W", "_", f"oellm_{__package__}")


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs, in the type of v, and the last state. All arithmetic is in float32 at least."""
    batch, length, heads, value_dim = v.shape
    output_dtype = v.dtype
    dtype = torch.promote_types(output_dtype, torch.float32)
    q, k = (each.repeat_interleave(heads // each.shape[2], dim=2) for each in (q, k))
    # From here on, all are (chunks, batch, heads, tokens of a chunk, width).
    q, k, v, log_decay, beta = (_in_chunks(each.to(dtype)) for each in (q, k, v, log_decay[..., None], beta[..., None]))

    between = _decay_between_tokens(log_decay)
    since_start = log_decay.cumsum(dim=-2).exp()
    until_end = between[..., -1, :, None]

    # What a token writes depends on what the chunk's earlier tokens wrote, which is a triangular system.
    # Its solution is linear in the state before the chunk: written = from_values - from_state @ state.
    overlaps = beta * between * (k @ k.mT)
    identity = torch.eye(overlaps.shape[-1], dtype=dtype, device=v.device)
    solution = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta.mT
    from_values = solution @ v
    from_state = solution @ (since_start * k)

    if state is None:
        state = v.new_zeros(batch, heads, k.shape[-1], value_dim)
    states = []
    written = []
    for values, reads, keys, decay in zip(from_values, from_state, until_end * k, since_start[..., -1:, :]):
        states.append(state)
        written.append(values - reads @ state)
        state = decay * state + keys.mT @ written[-1]

    from_earlier_chunks = (since_start * q) @ torch.stack(states)
    from_own_chunk = (between * (q @ k.mT)) @ torch.stack(written)
    output = (from_earlier_chunks + from_own_chunk).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return output[:, :length].to(output_dtype), state


def _in_chunks(x: Tensor) -> Tensor:
    """The last chunk is filled with zeros. Such tokens leave the state as it is."""
    length = x.shape[1]
    size = min(length, DELTA_RULE_CHUNK)
    padded = functional.pad(x, (0, 0, 0, 0, 0, -length % size))
    return padded.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()


def _decay_between_tokens(log_decay: Tensor) -> Tensor:
    """At [i, j], how much is left at token i of what token j wrote. That is 0 for a later j.

    Each entry sums its own terms. A difference of running sums would lose the weak decays that follow a strong one.
    """
    size = log_decay.shape[-2]
    terms = log_decay.expand(*log_decay.shape[:-1], size).tril(-1)
    return terms.cumsum(dim=-2).exp().tril()


@torch.library.custom_op(f"{OPERATORS}::delta_rule", mutates_args=())
def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """The outputs from an empty state, as one operator. It keeps only its inputs, and no compiler unrolls its loop."""
    output, _ = chunked_delta_rule(q, k, v, log_decay, beta)
    return output.contiguous()


@torch.library.custom_op(f"{OPERATORS}::delta_rule_backward", mutates_args=())
def _gradients(output_gradient: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    # Autograd is off inside an operator, and torch.func is not.
    _, pull_back = torch.func.vjp(lambda *inputs: chunked_delta_rule(*inputs)[0], *inputs)[:2]
    return [gradient.contiguous() for gradient in pull_back(output_gradient)]


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, ...]:
    return tuple(_gradients(output_gradient, list(ctx.saved_tensors)))


delta_rule.register_autograd(_backward, setup_context=_keep_inputs)
# The sizes of the results, for the compiler.
delta_rule.register_fake(lambda q, k, v, log_decay, beta: v.new_empty(v.shape))
_gradients.register_fake(lambda output_gradient, inputs: [each.new_empty(each.shape) for each in inputs])
