"""Mistakes that no run on CPUs shows. Each is planted in a simulated rank, before it builds its model."""

import torch
import torch.distributed as dist

from oellm.models.attention import Attention


def _in_attention(mistake):
    Attention.on_values = lambda attention, v, x, context: mistake(v)


def host_tensor():
    _in_attention(lambda v: v * torch.ones(v.shape[-1], dtype=v.dtype))


def first_gpu():
    _in_attention(lambda v: v * torch.ones(1, device="cuda:0").to(v))


def host_tensor_in_collective():
    def mistake(v):
        dist.all_reduce(torch.ones(1))
        return v

    _in_attention(mistake)


def read_value():
    _in_attention(lambda v: v / v.max().item())


def blocking_copy():
    _in_attention(lambda v: v * torch.tensor([2.0], dtype=v.dtype, device=v.device))


def graph_break():
    """With `fullgraph`, it would end the run."""
    _in_attention(torch.compiler.disable(torch.clone))
    compile_as_asked = torch.compile
    torch.compile = lambda function, **settings: compile_as_asked(function, **settings | {"fullgraph": False})


def uncounted_activations():
    _in_attention(lambda v: v[..., None].repeat(1, 1, 1, 1, 64).tanh().mean(dim=-1))
