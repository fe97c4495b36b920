"""Saving and resuming, by all ranks together. It stands where TorchTitan's `CheckpointManager` would."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from oellm.data.mixing import Cursor
from oellm.errors import RunError, UserError
from oellm.files import sync
from oellm.training import checkpoint_folder as folder
from oellm.training.checkpoint_folder import Saved
from oellm.training.optimizers import Moments
from oellm.training.plan import Plan

log = logging.getLogger(__name__)


def from_every_rank(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_first_rank(action: Callable[[], Any]) -> Any:
    """Every rank gets the result, and none goes on before it exists."""
    result = [action() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]


class Checkpoints:
    def __init__(self, plan: Plan, model: nn.Module, optimizers: Any) -> None:
        self._plan, self._model, self._moments = plan, model, Moments(optimizers)
        self._folder = plan.run.checkpoints

    def is_due(self, step: int) -> bool:
        job = self._plan.job
        return step % job["checkpoint.interval"] == 0 or step in job["checkpoint.extra_steps"]

    def save(self, cursor: Cursor, tokens: int) -> None:
        job, began = self._plan.job, time.monotonic()
        draft = folder.draft_folder(self._folder, cursor.step)
        try:
            dcp.save(self._state(), checkpoint_id=draft)
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if dist.get_rank() == 0:
                folder.remove_drafts(self._folder)
            raise RunError(
                f"Cannot save step {cursor.step} in {self._folder}: {cause}. Is the disk or the quota full? "
                "Earlier checkpoints are intact."
            ) from error
        own = [*draft.glob(f"__{dist.get_rank()}_*.distcp"), *([draft / ".metadata"] * (dist.get_rank() == 0))]
        described = from_every_rank({path.name: folder.describe_file(path) for path in own})
        if dist.get_rank() == 0:
            sync(self._plan.run.metrics)  # A resumed run has a line for every step before its checkpoint.
            files = {name: facts for of_rank in described for name, facts in of_rank.items()}
            folder.publish(Saved(draft, cursor, tokens, job.values, self._plan.identity(), files))
            folder.prune(self._folder, job["checkpoint.keep_latest_k"], job["checkpoint.extra_steps"])
        log.info("Saved step %d in %.1f s.", cursor.step, time.monotonic() - began)

    def resume(self) -> Saved | None:
        """Load the newest whole checkpoint. With checkpoints there and none whole, refuse to start afresh."""
        damaged: dict[Path, str] = {}
        saved = None
        for path in on_first_rank(self._candidates):
            saved = folder.read_saved(path)
            problem: str | None = f"{folder.DESCRIPTION} is missing or damaged"
            if saved:
                problem = saved.damage(sorted(saved.files)[dist.get_rank() :: dist.get_world_size()])
            if not (problem := next(filter(None, from_every_rank(problem)), None)):
                break
            damaged[path], saved = problem, None
        if damaged and not saved:
            listing = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
            raise UserError(
                f"No checkpoint in {self._folder} is whole ({listing}). "
                "Restore one, or move the folder away to train from the start."
            )
        if saved:
            dcp.load(self._state(), checkpoint_id=saved.path)
        for path, problem in damaged.items() if dist.get_rank() == 0 else ():
            log.warning("%s is damaged (%s), and is now %s.", path, problem, folder.set_aside(path).name)
        return saved

    def _candidates(self) -> list[Path]:
        folder.remove_drafts(self._folder)
        return folder.step_folders(self._folder)

    def _state(self) -> dict[str, Any]:
        """TorchTitan's layout, with the weights at the top level. They are loaded in place."""
        return {**get_model_state_dict(self._model), "optimizer": self._moments}
