"""Two habits of TorchTitan's training loop that cost time or mislead."""

from __future__ import annotations

import logging
import time
from types import SimpleNamespace

import torchtitan.train

_IDLE_WARNINGS = (
    "Error running lspci",  # These two concern TorchTitan's MFU figure, which we do not report.
    "Peak flops undefined",
    "ENV[TORCH_NCCL_ASYNC_ERROR_HANDLING] = 1 ",  # torchrun set it, not the user.
    "DTensor random operators may not have complete support",  # Our weights are not drawn by DTensor.
    "DTensor manual_seed() may not have complete support",
    "Pipeline Parallel loss is not visible",  # Our first rank has every figure.
    "Set timeout is now only supported for either nccl or gloo",  # For a mesh that never communicates.
)


def skip_closing_sleep() -> None:
    """Rank 0 sleeps two seconds to let the others finish. Our trainer ends on a barrier instead."""
    torchtitan.train.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda seconds: None)


def concerns_user(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return not any(idle in message for idle in _IDLE_WARNINGS)
