"""A worked plug-in: a short causal convolution before every MLP, and the Lion optimizer (Chen et al., 2023).

[job]
plugin = "examples/plugin.py"
[plugin]
kernel_size = 3
[optimizer]
name = "plugin"
lr = 3e-4
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from oellm.plugin import Block, Context, Decoder, Job, Normal, key

KEYS = [
    key("kernel_size", 4, "Tokens that the convolution sees, the current one included.", minimum=1),
    key("dropout", 0.0, "Share of the convolution's outputs that training drops.", minimum=0, below=1),
]


class ShortConvolution(nn.Module):
    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.empty(kernel_size, dim))
        self.roles = {"taps": "convolution"}
        self.initial_values = {"taps": Normal(0.1)}

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        mixed = torch.zeros_like(x)
        for distance, tap in enumerate(self.taps):
            # A token looks back no further than its position, so never into another document.
            is_inside_document = (positions >= distance)[..., None]
            mixed = mixed + tap * x.roll(distance, dims=1) * is_inside_document
        return mixed


class ConvolutionBlock(Block):
    """It keeps the layers that the job gives this block, and adds the convolution to the MLP's input."""

    def __init__(self, model: Decoder, number: int, kernel_size: int, dropout: float) -> None:
        super().__init__(model.shape, number, model.kinds)
        self.convolution = ShortConvolution(model.shape.dim, kernel_size)
        self.dropout = nn.Dropout(dropout)

    def apply_mlp(self, x: Tensor, context: Context) -> Tensor:
        return super().apply_mlp(x + self.dropout(self.convolution(x, context.positions)), context)


def build_model(model: Decoder, job: Job) -> Decoder:
    for number in model.layers:
        model.layers[number] = ConvolutionBlock(model, int(number), job["plugin.kernel_size"], job["plugin.dropout"])
    return model


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], beta1: float, beta2: float) -> None:
        super().__init__(groups, {"beta1": beta1, "beta2": beta2})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                direction = state["momentum"].lerp(parameter.grad, 1 - group["beta1"]).sign()
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(parameter.grad, 1 - group["beta2"])


def build_optimizer(groups: list[dict[str, Any]], job: Job) -> Lion:
    return Lion(groups, job["optimizer.beta1"], job["optimizer.beta2"])
