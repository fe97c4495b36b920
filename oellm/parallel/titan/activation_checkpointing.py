"""A workaround for selective activation checkpointing by operation, under expert parallelism."""

from __future__ import annotations

import torch
from torch.utils.checkpoint import SAC_IGNORED_OPS


def ignore_profiler_marks() -> None:
    """The experts' FSDP hooks run inside the checkpointed block, and mark more ranges the second time.

    torch 2.13 takes that for a block that computed something else, and fails.
    """
    SAC_IGNORED_OPS.add(torch.ops.profiler._record_function_enter_new.default)
    SAC_IGNORED_OPS.add(torch.ops.profiler._record_function_exit._RecordFunction)
