"""A worked layer: a token mixer that blends each token with a few before it, and has no attention at all.

[job]
plugin = "examples/token_shift.py"
[model]
layer_types = ["token_shift", "full_attention"]
[layer.token_shift]
reach = 2
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from oellm.plugin import Context, Metric, Option, Shape, TokenMixer


class TokenShift(TokenMixer):
    options = {"reach": Option(3, "Earlier tokens that each token is blended with.", minimum=1)}
    reports = {"shift_gate": Metric()}

    def __init__(self, shape: Shape, reach: int) -> None:
        super().__init__()
        self.reach = reach
        self.choose = nn.Linear(shape.dim, shape.dim)
        self.wo = nn.Linear(shape.dim, shape.dim, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        earlier = torch.zeros_like(x)
        for distance in range(1, self.reach + 1):
            # A token looks back no further than its position, so never into another document.
            is_inside_document = (context.positions >= distance)[..., None]
            earlier = earlier + x.roll(distance, dims=1) * is_inside_document / self.reach
        gate = self.choose(x).sigmoid()
        context.report("shift_gate", gate.mean(dim=-1))
        return self.wo(gate * earlier + (1 - gate) * x)


LAYERS = {"token_shift": TokenShift}
