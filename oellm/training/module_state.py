"""Running a model outside the step, without a trace in its modules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Undo what forward passes do to the modules' buffers and attributes, such as a running mean or a counter."""
    attributes = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    values = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for module, own, buffers in attributes:
            vars(module).update(own)
            module._buffers.update(buffers)
        with torch.no_grad():
            for buffer, value in values:
                buffer.copy_(value)
