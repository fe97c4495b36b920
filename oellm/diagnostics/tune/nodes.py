"""Trials on all nodes at once. The first node orders each one, and the others answer, through files in a folder."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oellm.diagnostics.trial import OutOfMemory, Trial
from oellm.diagnostics.tune.search import Settings
from oellm.errors import RunError, UserError
from oellm.files import read_record, write_record
from oellm.run.folder import RunFolder
from oellm.run.layout import Layout


class NodeTrials:
    """One node's part in the trials. `train` runs its ranks of one trial."""

    def __init__(
        self, train: Callable[[RunFolder, Settings], Trial], layout: Layout, folder: Path, patience_seconds: float
    ) -> None:
        self._train = train
        self._layout = layout
        self._folder = folder
        self._patience_seconds = patience_seconds
        self._numbers = itertools.count()

    def lead(self, settings: Settings) -> Trial | None:
        """On the first node: run one trial on all nodes. None if any of them ran out of memory."""
        number = self._order(settings)
        try:
            trial = self._run(number, settings)
        except (RunError, UserError) as failure:
            # Where another node runs out of memory, this one only sees a broken collective.
            if self._others_ran_out_of_memory(number) or isinstance(failure, OutOfMemory):
                return None
            raise
        if self._others_ran_out_of_memory(number):
            return None
        return trial

    def dismiss(self) -> None:
        """On the first node: tell the others that no trial follows, and wait until they have heard it."""
        self._outcomes(self._order(None))

    def follow(self) -> None:
        """On any other node: run the trials that the first one orders."""
        for number in self._numbers:
            settings = self._await(f"order-{number}.json")["settings"]
            if settings is None:
                self._answer(number, out_of_memory=False)
                return
            try:
                self._run(number, settings)
            except (RunError, UserError) as failure:
                self._answer(number, out_of_memory=isinstance(failure, OutOfMemory))
            else:
                self._answer(number, out_of_memory=False)

    def _run(self, number: int, settings: Settings) -> Trial:
        return self._train(RunFolder(self._folder / f"trial-{number}"), settings)

    def _order(self, settings: Settings | None) -> int:
        number = next(self._numbers)
        write_record(self._folder / f"order-{number}.json", {"settings": settings})
        return number

    def _answer(self, number: int, out_of_memory: bool) -> None:
        outcome = self._folder / f"outcome-{number}-{self._layout.node_rank}.json"
        with contextlib.suppress(FileNotFoundError):  # The first node removes the folder once it has read the last.
            write_record(outcome, {"out_of_memory": out_of_memory})

    def _outcomes(self, number: int) -> list[dict[str, Any]]:
        return [self._await(f"outcome-{number}-{node}.json") for node in range(1, self._layout.nodes)]

    def _others_ran_out_of_memory(self, number: int) -> bool:
        return any(outcome["out_of_memory"] for outcome in self._outcomes(number))

    def _await(self, name: str) -> dict[str, Any]:
        deadline = time.monotonic() + self._patience_seconds
        # Listing the folder makes NFS forget that the file was missing.
        while not (self._folder.is_dir() and name in os.listdir(self._folder)):
            if time.monotonic() > deadline:
                raise RunError(f"Another node did not write {self._folder / name}. Do all nodes see that folder?")
            time.sleep(0.2)
        return read_record(self._folder / name)
