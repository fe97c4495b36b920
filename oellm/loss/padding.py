"""Padding the vocabulary for tensor cores.

Their fast kernels need each token's logits to fill a multiple of 16 bytes, which GPT-2's 50,257 do not. Only the
operand of the head's matmuls is padded. No parameter is, so checkpoints, exports and sampling never see padding.
That costs one copy of the head for each micro-batch, beside matmuls that use each of its values thousands of times.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

ALIGNED = 8  # A vocabulary that is a multiple of this is left alone.
PADDED = 64  # Any other grows to a multiple of this, which fills whole cache lines too.
PADDING_DEVICES = ("cuda",)


def pad_vocabulary(weight: Tensor) -> Tensor:
    """The head's weight, (vocabulary, dim), with rows of zeros after it where they help."""
    if weight.device.type not in PADDING_DEVICES or len(weight) % ALIGNED == 0:
        return weight
    return functional.pad(weight, (0, 0, 0, -len(weight) % PADDED))


def padded_logits(hidden: Tensor, weight: Tensor, vocab_size: int, buffer: Tensor) -> Tensor:
    """The logits of a weight that may be padded, in the first rows of `buffer`. Padding has a probability of 0."""
    logits = torch.mm(hidden, weight.T, out=buffer[: len(hidden)])
    if len(weight) > vocab_size:
        logits[:, vocab_size:].fill_(-torch.inf)
    return logits
