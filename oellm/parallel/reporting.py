"""Carrying a block's reports and passed tensors across activation checkpointing, compilation and FSDP.

`context.report` and `context.send` write into dictionaries. Under activation checkpointing that would happen twice,
the compiler refuses it, and FSDP would not see that a tensor depends on the block's weights. So what a block receives
crosses all three as an argument, and what it reports and sends as return values.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor, nn

from oellm.models.context import Context
from oellm.models.decoder import Decoder

ByName = dict[str, Tensor]
Arguments = tuple[Tensor, Context, ByName]  # The residual stream, the context, and what the block receives.
Results = tuple[Tensor, ByName, ByName]  # The residual stream, what the block reported, and what it sent.


class ReturnsReports(nn.Module):
    """The innermost wrapper of a block. It has no side effects."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._reporting_block = block

    def forward(self, x: Tensor, context: Context, received: ByName) -> Results:
        reported: ByName = {}
        sent: ByName = {}
        x = self._reporting_block(x, replace(context, received=received, reported=reported, sent=sent))
        # FSDP hooks each result, which is not safe on a view or on an argument.
        return x, reported, {name: tensor.clone() for name, tensor in sent.items()}


def return_reports(model: Decoder) -> None:
    """Wrap each block that reports, sends or receives. Call this before any other wrapper is applied."""
    for number in _wrapped_blocks(model):
        model.layers[number] = ReturnsReports(model.layers[number])


def hand_reports_back(model: Decoder) -> None:
    """Let the wrapped blocks look like plain ones to the decoder. Call this after all other wrappers are applied."""
    for number in _wrapped_blocks(model):
        model.layers[number].register_forward_pre_hook(_hand_in, prepend=True)  # Before FSDP's.
        model.layers[number].register_forward_hook(_hand_back)


def _wrapped_blocks(model: Decoder) -> list[str]:
    return [number for number in model.layers if model.declared[number] or not model.routes[number].is_empty]


def _hand_in(block: nn.Module, arguments: tuple[Tensor, Context]) -> Arguments:
    x, context = arguments
    if not context.received:
        return x, context, {}
    # FSDP would copy a context that holds a tensor with a gradient, and the decoder reads the original.
    return x, replace(context, received={}), dict(context.received)


def _hand_back(block: nn.Module, arguments: Arguments, results: Results) -> Tensor:
    _, context, _ = arguments
    x, reported, sent = results
    context.reported.update(reported)
    context.sent.update(sent)
    return x
