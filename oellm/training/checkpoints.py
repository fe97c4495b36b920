"""Saving and resuming, by all ranks together. It stands where TorchTitan's `CheckpointManager` would."""

from __future__ import annotations

import copy
import functools
import logging
import math
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException

from oellm.errors import RunError, UserError
from oellm.files import sync, write_record
from oellm.models.initial_weights import plain_name
from oellm.optim.optimizers import Optimizers
from oellm.parallel.collectives import from_every_rank, on_first_rank
from oellm.parallel.shards import local
from oellm.planning.plan import Plan, make_plan
from oellm.run import checkpoint_folder as folder
from oellm.run.branching import release_parent
from oellm.run.checkpoint_folder import Progress, Saved
from oellm.run.heartbeat import beat
from oellm.run.retention import prune
from oellm.weights.dcp_files import DcpFiles
from oellm.weights.read import fill_initial

log = logging.getLogger(__name__)


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *arguments: Any) -> Any:
        """torch reports a failed write as a wrong position in its archive. Only this rank still has the cause."""
        try:
            return super().write_data(*arguments)
        except RuntimeError as error:
            cause = error.__context__
            while cause and not isinstance(cause, OSError):
                cause = cause.__context__
            raise cause or error from None


class Checkpoints:
    def __init__(self, plan: Plan, parts: Sequence[nn.Module], optimizers: Optimizers) -> None:
        self._plan, self._parts, self._optimizers = plan, parts, optimizers
        self._folder, self._last_save = plan.run.checkpoints, time.monotonic()
        self._last_before_cooldown = plan.rates.last_step_before("cooldown")  # The run can be extended from there.
        self._in_background: Future[None] | None = None
        self._group: Any = None
        self._host_copy: dict[str, Any] = {}
        if plan.job["checkpoint.enable"] and plan.job["checkpoint.async_mode"] != "disabled":
            # A group of its own: another thread's collectives must not mix with those of training.
            timeout = timedelta(seconds=plan.job["comm.train_timeout_seconds"])
            self._group, self._background = dist.new_group(backend="gloo", timeout=timeout), ThreadPoolExecutor(1)

    def is_due(self, step: int) -> bool:
        job = self._plan.job
        is_named = step in job["checkpoint.extra_steps"] or step == self._last_before_cooldown
        return is_named or step % job["checkpoint.interval"] == 0

    def is_overdue(self) -> bool:
        """By this rank's clock."""
        minutes = self._plan.job["checkpoint.interval_minutes"]
        return minutes is not None and time.monotonic() - self._last_save >= 60 * minutes

    def save(self, progress: Progress, is_timed: bool) -> None:
        self.wait()
        beat()
        plan, began, step = self._plan, time.monotonic(), progress.cursor.step
        state = {**self._weights(), **self._optimizers.saved_state()}
        if name := next(filter(None, from_every_rank(_first_non_finite(state))), None):
            raise RunError(
                f"Training diverged: {name} is not finite after step {step}, so that step was not saved. "
                "Try a lower optimizer.lr."
            )
        path = folder.draft_folder(self._folder, step)
        draft = Saved(
            path, progress, plan.job.values, plan.identity, plan.weights, {}, is_timed, self._last_before_cooldown
        )
        if self._group is None:
            self._complete(draft, lambda: dcp.save(state, storage_writer=_Writer(path)), began)
        else:
            writer = _Writer(path, per_thread_copy_ahead=0)  # Copying ahead would use a GPU from the other thread.
            write = functools.partial(dcp.save, self._on_host(state), storage_writer=writer, process_group=self._group)
            self._in_background = self._background.submit(self._complete, draft, write, began)
        self._last_save = time.monotonic()

    @torch.no_grad()
    def _on_host(self, state: dict[str, Any]) -> dict[str, Any]:
        """Into the memory of the last copy: faulting new pages in takes longer than filling them."""
        earlier, self._host_copy = self._host_copy, {}
        for key, value in state.items():
            old = earlier.pop(key, None)
            if not isinstance(value, Tensor):
                self._host_copy[key] = copy.deepcopy(value)
            elif isinstance(old, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype):
                local(old).copy_(local(value))
                self._host_copy[key] = old
            else:
                self._host_copy[key] = value.to("cpu", copy=True)
        return self._host_copy

    def wait(self, block: bool = True) -> None:
        """Raises what went wrong with a save in the background."""
        if self._in_background and (block or self._in_background.done()):
            pending, self._in_background = self._in_background, None
            pending.result()

    def _complete(self, draft: Saved, write: Callable[[], Any], began: float) -> None:
        job, rank, step = self._plan.job, dist.get_rank(), draft.cursor.step
        try:
            write()
            own = [*draft.path.glob(f"__{rank}_*.distcp"), *([draft.path / ".metadata"] if rank == 0 else [])]
            described = from_every_rank({path.name: folder.describe_file(path) for path in own}, self._group)
            if rank == 0:
                sync(self._plan.run.metrics)  # A resumed run has a line for every step before its checkpoint.
                folder.publish(replace(draft, files={name: facts for own in described for name, facts in own.items()}))
                write_record(self._plan.run.last_save, {"step": step})
        except (CheckpointException, OSError) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            shutil.rmtree(draft.path, ignore_errors=True)  # Which also makes room for the report of this failure.
            raise RunError(
                f"Cannot save step {step} in {self._folder}: {getattr(cause, 'strerror', None) or cause}. "
                "Is the disk or the quota full? Earlier checkpoints are intact, and the same command resumes."
            ) from error
        if rank == 0:
            prune(
                self._folder, job["checkpoint.keep_latest_k"], job["checkpoint.extra_steps"], draft.last_before_cooldown
            )
            release_parent(self._plan.run)
        log.info("Saved step %d in %.1f s.", step, time.monotonic() - began)

    def load(self) -> None:
        """From the run's own checkpoint; else from the one that it branches from; else from nothing."""
        plan = self._plan
        if plan.origin.own_checkpoint:
            self._read(plan.origin.own_checkpoint, with_moments=True)
            log.info("Resumed from %s.", plan.origin.own_checkpoint.path)
        elif plan.origin.parent_checkpoint:
            if problem := _damage(plan.origin.parent_checkpoint):
                raise plan.job.error("checkpoint.initial_load_path", f"is damaged: {problem}. Take another step.")
            self._read(plan.origin.parent_checkpoint, with_moments=not plan.job["checkpoint.initial_load_model_only"])
            log.info("Started from %s.", plan.origin.parent_checkpoint.path)
        elif plan.origin.imported:
            fill_initial(plan.origin.imported, plan.shape, self._weights())
            log.info("Started from the %s weights in %s.", plan.origin.imported.kind, plan.origin.imported.path)

    def _read(self, saved: Saved, with_moments: bool) -> None:
        files = DcpFiles(saved.path)
        files.load(self._weights(), together=True)
        if with_moments:
            self._optimizers.load_state(files)

    def _weights(self) -> dict[str, Tensor]:
        return {plain_name(name): tensor for part in self._parts for name, tensor in part.state_dict().items()}


def verified(plan: Plan) -> Plan:
    """The plan for the run's newest whole checkpoint. Its length, rates and data all follow from that one."""
    newest, damaged = _newest_whole(plan.run.checkpoints)
    if plan.origin.own_checkpoint and not newest:
        raise UserError(f"{plan.origin.own_checkpoint.path} disappeared while the job was starting.")
    if not newest or (plan.origin.own_checkpoint and newest.path == plan.origin.own_checkpoint.path):
        return plan
    again = make_plan(copy.deepcopy(plan.asked), plan.ranks, known_damaged=damaged)
    vars(plan.job).update(vars(again.job))  # The parts that TorchTitan will build hold this very job.
    return replace(again, job=plan.job)


def _newest_whole(checkpoints: Path) -> tuple[Saved | None, list[Path]]:
    """And the damaged ones after it. With checkpoints there and none whole, it refuses to start afresh."""

    def names() -> list[str]:
        folder.remove_drafts(checkpoints)
        return [path.name for path in folder.step_folders(checkpoints)]

    damaged: dict[Path, str] = {}
    for name in on_first_rank(names):
        saved = folder.read_saved(checkpoints / name)
        if problem := _damage(saved):
            damaged[checkpoints / name] = problem
            continue
        for path, problem in damaged.items() if dist.get_rank() == 0 else ():
            # Without a description it may be somebody else's, and it stays until its name is needed.
            fate = f"is now {folder.set_aside(path).name}" if (path / folder.DESCRIPTION).exists() else "is ignored"
            log.warning("%s is damaged (%s), and %s.", path, problem, fate)
        return saved, list(damaged)
    if damaged:
        raise folder.none_is_whole(checkpoints, damaged)
    return None, []


def _damage(saved: Saved | None) -> str | None:
    """The ranks share the reading, and all get the same answer."""
    own_files = sorted(saved.files)[dist.get_rank() :: dist.get_world_size()] if saved else []
    problem = saved.damage(own_files) if saved else folder.UNDESCRIBED
    return next(filter(None, from_every_rank(problem)), None)


@torch.no_grad()
def _first_non_finite(state: dict[str, Any]) -> str | None:
    """An optimiser can overflow on finite gradients."""
    tensors = {name: local(value) for name, value in state.items() if isinstance(value, Tensor)}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    # A sum is much quicker to make than a mask. It can overflow by itself, so it only names suspects.
    sums = {name: tensor.sum() for name, tensor in tensors.items()}
    suspects = (name for name, total in sums.items() if not math.isfinite(total))
    return next((name for name in suspects if not tensors[name].isfinite().all()), None)
