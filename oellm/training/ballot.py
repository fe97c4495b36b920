"""How the ranks agree, at every step, on whether to stop and whether to save by the clock."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from oellm.parallel.collectives import to_device
from oellm.training.stopping import REASONS


@dataclass(frozen=True)
class Vote:
    stop_reason: str | None = None
    is_save_overdue: bool = False


class Ballot:
    """Cast before a step and counted after it. What any rank asks for holds for all."""

    def __init__(self, own: Vote, device: torch.device) -> None:
        self._own = own
        if dist.get_world_size() == 1:
            return
        marks = [own.is_save_overdue, *(own.stop_reason == reason for reason in REASONS)]
        counts = to_device(np.array(marks, np.int64), device)
        dist.all_reduce(counts)
        self._counts = counts.to("cpu", non_blocking=True)
        self._arrived = torch.get_device_module(device).Event()
        self._arrived.record()

    def count(self) -> Vote:
        if dist.get_world_size() == 1:
            return self._own
        # This waits for the start of the step only. A GPU has all the rest of it queued, and stays busy.
        self._arrived.synchronize()
        overdue, *stops = self._counts.tolist()
        for reason, votes in zip(REASONS, stops):
            if votes:
                return Vote(reason, overdue > 0)
        return Vote(None, overdue > 0)
