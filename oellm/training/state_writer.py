"""Writes the ranks' state as one of torch's distributed checkpoints, and plans anew only when that state changes."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from oellm.errors import RunError
from oellm.files import sync
from oellm.parallel.collectives import from_every_rank, gather_bytes, scatter_bytes
from oellm.training.save_plan import GlobalPlan, describe_items, describe_results, unpack
from oellm.weights.float8_files import without_float8_wrapper

INDEX = ".metadata"


class StateWriter:
    """All ranks call `write` together. `group` is a Gloo group of them all, so no plan passes through a GPU."""

    def __init__(self, group: dist.ProcessGroup, in_background: bool) -> None:
        self._group = group
        self._in_background = in_background
        self._planned_for: list[str] = []  # The digest of each rank's items.
        self._own_numbers: list[int] = []  # Which of its items this rank writes.
        self._plan: GlobalPlan | None = None  # On the first rank.

    def write(self, state: dict[str, Any], folder: Path) -> None:
        """If one rank fails, all raise a RunError with its reason."""
        planner = _Planner()
        planner.set_up_planner(state)
        held = planner.create_local_plan()
        self._renew_plan(describe_items(held.items, planner.mappings))
        items = [held.items[number] for number in self._own_numbers]
        with self._failing_together():
            own_results = self._write_items(replace(held, items=items), planner, folder)
        results = gather_bytes(own_results, self._group)
        with self._failing_together():
            if self._plan:
                (folder / INDEX).write_bytes(self._plan.index(results))
                sync(folder / INDEX)

    def _renew_plan(self, description: bytes) -> None:
        digests = from_every_rank(hashlib.sha256(description).hexdigest(), self._group)
        if digests == self._planned_for:
            return
        descriptions = gather_bytes(description, self._group)
        shares = []
        with self._failing_together():
            if dist.get_rank() == 0:
                self._plan = GlobalPlan(descriptions)
                shares = self._plan.shares()
        self._own_numbers = unpack(scatter_bytes(shares, self._group))
        self._planned_for = digests

    def _write_items(self, plan: SavePlan, planner: dcp.SavePlanner, folder: Path) -> bytes:
        writer = dcp.FileSystemWriter(folder)
        if self._in_background:
            writer.per_thread_copy_ahead = 0  # Copying ahead would use the GPU from that thread.
        rank = dist.get_rank()
        writer.set_up_storage_writer(is_coordinator=rank == 0, rank=rank, use_collectives=False)
        results = writer.write_data(writer.prepare_local_plan(plan), planner).wait()
        return describe_results(plan.items, results)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        failure = None
        try:
            yield
        except Exception as error:  # The other ranks must not wait for this one, whatever went wrong.
            failure = error
        for reason in from_every_rank(failure and reason_of(failure), self._group):
            if reason:
                raise RunError(reason) from failure


class _Planner(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item: WriteItem) -> Any:
        return without_float8_wrapper(super().resolve_data(write_item))


def reason_of(error: BaseException) -> str:
    """torch reports a failed write as a wrong position in its archive. The system's reason lies further back."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    return getattr(cause, "strerror", None) or str(error) or type(error).__name__
