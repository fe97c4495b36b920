"""Carrying a block's named metrics and losses across activation checkpointing, compilation and FSDP.

`context.report` writes into a dictionary. Under activation checkpointing that would count twice, the compiler refuses
it, and FSDP would not see that a loss depends on the block's weights. So the reports cross all three as return values.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor, nn

from oellm.models.context import Context
from oellm.models.decoder import Decoder

Reported = dict[str, Tensor]


class ReturnsReports(nn.Module):
    """The innermost wrapper of a block. It returns what the block reported, beside the residual stream."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._reporting_block = block

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Reported]:
        reported: Reported = {}
        x = self._reporting_block(x, replace(context, reported=reported))
        return x, reported


def return_reports(model: Decoder) -> None:
    """Wrap each block that declares a metric or a loss. Call this before any other wrapper is applied."""
    for number, block in list(model.layers.items()):
        if model.declared[number]:
            model.layers[number] = ReturnsReports(block)


def hand_reports_back(model: Decoder) -> None:
    """Let the wrapped blocks look like plain ones to the decoder. Call this after all other wrappers are applied."""
    for number, block in model.layers.items():
        if model.declared[number]:
            block.register_forward_hook(_hand_back)


def _hand_back(block: nn.Module, arguments: tuple[Tensor, Context], result: tuple[Tensor, Reported]) -> Tensor:
    _, context = arguments
    x, reported = result
    context.reported.update(reported)
    return x
