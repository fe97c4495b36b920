"""Which settings `tune` tries next. Every trial costs a launch and a compile, so it varies one thing at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from oellm.errors import UserError
from oellm.planning.degrees import REPLICATE, SHARD, check_split, resolve_degrees
from oellm.planning.estimate import MODE, OPTION, REDUCE_ONCE, RESHARD, estimate_memory
from oellm.planning.plan import Plan

ROWS = "training.local_batch_size"
TUNED = (ROWS, MODE, OPTION, REPLICATE, SHARD, RESHARD, REDUCE_ONCE)
HOPELESS = 1.3  # Settings whose estimate is this many times the card's memory are not tried.
_RECOMPUTATIONS = ({MODE: "none", OPTION: None}, {MODE: "selective", OPTION: "2"}, {MODE: "full", OPTION: None})

Settings = dict[str, Any]


class Search:
    def __init__(
        self, plan: Plan, nodes: int, gpu_memory_gib: float | None, measure: Callable[[Settings], float | None]
    ) -> None:
        """`plan` has its choices made. `measure` gives tokens a second, or None if memory runs out."""
        self._plan, self._nodes, self._room, self._measure = plan, nodes, gpu_memory_gib, measure
        self.results: list[tuple[Settings, float | None]] = []
        self.start = {key: plan.job[key] for key in TUNED} | {SHARD: -1, REPLICATE: plan.degrees.replicas}
        if self.start[MODE] != "selective":
            self.start[OPTION] = None

    @property
    def best(self) -> Settings | None:
        rates = [(rate, settings) for settings, rate in self.results if rate]
        return max(rates, key=lambda pair: pair[0])[1] if rates else None

    def run(self) -> None:
        self._try(self.start)
        self._batches(self.start)
        if not self.best:
            self._batches({**self.start, **self._sharding(1, keeps=False)})
        for sharding in self._shardings() if self.best else ():
            self._try({**(self.best or {}), **sharding})

    def _batches(self, base: Settings) -> None:
        """For each recomputation, the largest micro-batches that fit. It pays only if it allows larger ones."""
        share = self._plan.job["training.global_batch_size"] // self._plan.degrees.data
        sizes = [rows for rows in range(share, 0, -1) if not share % rows]
        for recomputation in _RECOMPUTATIONS:
            fitting = (rows for rows in sizes if self._try({**base, **recomputation, ROWS: rows}))
            if largest := next(fitting, None):
                next(fitting, None)  # Close to the limit, an allocator can be slow.
                sizes = [rows for rows in sizes if rows > largest]

    def _shardings(self) -> Iterator[Settings]:
        degrees = self._plan.degrees
        for copies in dict.fromkeys((1, self._nodes, degrees.data)) if degrees.data > 1 else ():
            yield self._sharding(copies, keeps=True)
            if copies < degrees.data:
                yield self._sharding(copies, keeps=False)

    def _sharding(self, copies: int, keeps: bool) -> Settings:
        if self._plan.degrees.pipeline > 1:
            return {REPLICATE: copies}
        return {REPLICATE: copies, RESHARD: "never" if keeps else "always", REDUCE_ONCE: keeps}

    def _try(self, settings: Settings) -> float | None:
        for earlier, rate in self.results:
            if earlier == settings:
                return rate
        if not self._is_possible(settings):
            return None
        self.results.append((settings, rate := self._measure(settings)))
        return rate

    def _is_possible(self, settings: Settings) -> bool:
        job = copy.deepcopy(self._plan.job)
        job.values |= settings
        try:
            degrees = resolve_degrees(job, self._plan.ranks)
            check_split(job, self._plan.shape, degrees)
        except UserError:
            return False
        return (
            not self._room
            or estimate_memory(replace(self._plan, job=job, degrees=degrees)).on_gpu <= HOPELESS * self._room
        )
