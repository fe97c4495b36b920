"""Warnings of TorchTitan and torch that would mislead a user of oellm."""

from __future__ import annotations

import logging

_MISLEADING = (
    "ENV[TORCH_NCCL_ASYNC_ERROR_HANDLING] = 1 ",  # torchrun set it, not the user.
    "DTensor random operators may not have complete support",  # Our weights are not drawn by DTensor.
    "DTensor manual_seed() may not have complete support",
    "Set timeout is now only supported for either nccl or gloo",  # For a mesh that never communicates.
)


def concerns_user(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return not any(text in message for text in _MISLEADING)
