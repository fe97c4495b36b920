"""Verifying and loading what an allocation starts from. All ranks call these functions together."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist
from torch import nn

from oellm.errors import UserError
from oellm.optim.optimizers import Optimizers
from oellm.parallel.collectives import from_every_rank, on_first_rank
from oellm.planning.plan import Plan, make_plan
from oellm.run import checkpoint_folder
from oellm.run.checkpoint_folder import Saved
from oellm.training.checkpoints import model_state
from oellm.weights.dcp_files import DcpFiles
from oellm.weights.read import fill_initial

log = logging.getLogger(__name__)


def verified(plan: Plan) -> Plan:
    """The plan for the run's newest checkpoint that passes its checksums.

    If that is an older one than was planned for, the run's length, learning rates and data are all planned again.
    """
    newest, damaged = _newest_intact(plan.run.checkpoints)
    planned = plan.origin.own_checkpoint
    if not newest:
        if planned:
            raise UserError(f"{planned.path} disappeared while the job was starting.")
        return plan
    if planned and planned.path == newest.path:
        return plan
    return make_plan(plan.asked, plan.ranks, known_damaged=damaged)


def restore(plan: Plan, parts: Sequence[nn.Module], optimizers: Optimizers) -> None:
    """Load the run's own checkpoint, or else its parent's, or else imported weights. A fresh run loads nothing."""
    origin = plan.origin
    if origin.imported:
        fill_initial(origin.imported, plan.shape, model_state(parts))
        log.info("Started from the %s weights in %s.", origin.imported.kind, origin.imported.path)
        return
    if not origin.checkpoint:
        return
    if origin.parent_checkpoint and (problem := _damage(origin.parent_checkpoint)):  # `verified` checks the run's own.
        raise plan.job.error("checkpoint.initial_load_path", f"is damaged: {problem}. Take another step.")
    files = DcpFiles(origin.checkpoint.path)
    state = model_state(parts)
    if plan.may_add_parameters:
        state = {name: tensor for name, tensor in state.items() if name in files.entries}
    files.load(state, together=True)
    if origin.restores_optimizer:
        optimizers.load_state(files)
    log.info("Resumed from %s." if origin.is_resume else "Started from %s.", origin.checkpoint.path)


def _newest_intact(checkpoints: Path) -> tuple[Saved | None, list[Path]]:
    """The newest intact checkpoint, and the damaged ones after it. It is an error if there are only damaged ones."""

    def tidy_and_list() -> list[str]:
        checkpoint_folder.remove_drafts(checkpoints)
        return [path.name for path in checkpoint_folder.step_folders(checkpoints)]

    damaged: dict[Path, str] = {}
    for name in on_first_rank(tidy_and_list):
        saved = checkpoint_folder.read_saved(checkpoints / name)
        if problem := _damage(saved):
            damaged[checkpoints / name] = problem
            continue
        if dist.get_rank() == 0:
            _set_aside(damaged)
        return saved, list(damaged)
    if damaged:
        raise checkpoint_folder.none_is_whole(checkpoints, damaged)
    return None, []


def _set_aside(damaged: dict[Path, str]) -> None:
    for path, problem in damaged.items():
        if (path / checkpoint_folder.DESCRIPTION).exists():
            log.warning("%s is damaged (%s), and is now %s.", path, problem, checkpoint_folder.set_aside(path).name)
        else:  # It may be somebody else's, so it stays until its name is needed.
            log.warning("%s is damaged (%s), and is ignored.", path, problem)


def _damage(saved: Saved | None) -> str | None:
    """What is wrong with a checkpoint. The ranks share the reading, and all get the same answer."""
    if saved:
        own_files = sorted(saved.files)[dist.get_rank() :: dist.get_world_size()]
        own_problem = saved.damage(own_files)
    else:
        own_problem = checkpoint_folder.UNDESCRIBED
    for problem in from_every_rank(own_problem):
        if problem:
            return problem
    return None
