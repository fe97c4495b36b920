"""Two habits of TorchTitan's training loop that cost time or mislead."""

from __future__ import annotations

import logging
import time
from types import SimpleNamespace

import torchtitan.train

# They concern TorchTitan's MFU figure, which we do not report.
_IDLE_WARNINGS = ("Error running lspci", "Peak flops undefined")


def skip_closing_sleep() -> None:
    """Rank 0 sleeps two seconds to let the others finish. Our trainer ends on a barrier instead."""
    torchtitan.train.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda seconds: None)


def concerns_user(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_IDLE_WARNINGS)
