"""The commands that take a diverged run up again from before its divergence, as a branch in a new folder."""

from __future__ import annotations

import itertools
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm.config.overrides import as_flags
from oellm.files import read_record
from oellm.planning.data.plan import RESTART
from oellm.planning.data.skipping import SKIP_BATCHES
from oellm.planning.origin.origin import INITIAL_STEP, LOAD_PATH, MODEL_ONLY
from oellm.planning.plan import Plan
from oellm.run.branching import secured_parent
from oellm.run.checkpoint_folder import Saved, read_saved, step_folders, step_of
from oellm.run.layout import Layout

LOWER_BY = 3
LEARNING_RATE_KEYS = ("optimizer.lr", "optimizer.matrices.lr", "lr_scheduler.lr_min_absolute")  # Each is absolute.
SKIPPED_BEFORE_ONSET = 20  # The batches that do the harm come a little before the loss shows it.


@dataclass(frozen=True)
class Rollback:
    checkpoint: int | None  # The step that both commands start from. None: from where the run itself started.
    with_lower_learning_rate: str
    past_the_batches: str


def plan_rollback(plan: Plan, layout: Layout, sound_step: int, onset: int, last_step: int) -> Rollback:
    """The weights were sound up to `sound_step`, and the loss was too high from `onset` to `last_step`."""
    saved = _newest_checkpoint(plan, sound_step)
    if saved:
        start = {LOAD_PATH: saved.path, MODEL_ONLY: False}
        # These two keys began the run. In a branch of it they would move the step and the data once more.
        if plan.job[INITIAL_STEP] != -1:
            start[INITIAL_STEP] = -1
        if plan.job[RESTART]:
            start[RESTART] = False
        first_step = saved.cursor.step + 1
    else:
        start = _same_start(plan)
        first_step = _first_step(plan)

    def command(name: str, remedy: dict[str, Any]) -> str:
        flags = {"job.dump_folder": _free_folder(plan.run.path, name), **start, **remedy}
        return shlex.join(["oellm", *_launcher(plan, layout), str(plan.run.config), *as_flags(flags)])

    skipped = [max(first_step, onset - SKIPPED_BEFORE_ONSET), last_step]
    return Rollback(
        checkpoint=saved.cursor.step if saved else None,
        with_lower_learning_rate=command("lower-lr", _lower_learning_rate(plan, onset)),
        past_the_batches=command("skipping", {SKIP_BATCHES: plan.job[SKIP_BATCHES] + skipped}),
    )


def _newest_checkpoint(plan: Plan, last_step: int) -> Saved | None:
    for path in step_folders(plan.run.checkpoints):
        saved = read_saved(path) if step_of(path) <= last_step else None
        if saved and not saved.missing_file():
            return saved
    return None


def _same_start(plan: Plan) -> dict[str, Any]:
    """A resumed job need not name the parent any more, and the parent may have pruned that checkpoint since."""
    parent = plan.start.parent
    if not parent:
        return {}
    start = {LOAD_PATH: parent["path"], MODEL_ONLY: parent["model_only"]}
    secured = secured_parent(plan.run, parent["path"])
    if secured and not os.path.exists(parent["path"]):
        start[LOAD_PATH] = secured.path
    if parent["model_only"] and plan.start.schedule_start:
        start[INITIAL_STEP] = plan.start.schedule_start
    return start


def _first_step(plan: Plan) -> int:
    """The first step of the whole run, and not of this allocation."""
    parent = plan.start.parent
    if parent and not parent["model_only"]:
        return parent["step"] + 1
    return plan.start.schedule_start + 1


def _lower_learning_rate(plan: Plan, onset: int) -> dict[str, Any]:
    """A run that diverged while it warmed up could not bear the learning rate that it had by then."""
    peak = plan.job["optimizer.lr"]
    too_high = peak
    if onset <= plan.learning_rates.last_warm_step:
        too_high = min(plan.learning_rates.at_step(onset) or peak, peak)
    factor = too_high / LOWER_BY / peak
    return {key: float(f"{plan.job[key] * factor:.2g}") for key in LEARNING_RATE_KEYS if plan.job[key]}


def _free_folder(run: Path, name: str) -> Path:
    names = itertools.chain([f"{run.name}-{name}"], (f"{run.name}-{name}-{number}" for number in itertools.count(2)))
    return next(path for path in map(run.with_name, names) if not os.path.lexists(path))


def _launcher(plan: Plan, layout: Layout) -> list[str]:
    """The command, with its options, that gives a new run the machines and the image of this one."""
    processes = f"--nproc={plan.ranks // layout.nodes}"
    submission = plan.job.path.with_name("submission.json")
    record = read_record(submission) if submission.exists() else {}
    if "options_to_repeat" in record:
        return ["submit", *record["options_to_repeat"], processes]

    image = record.get("image") or os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER")
    if not image:
        return ["train", processes]
    if "SLURM_JOB_ID" not in os.environ:
        return ["submit", "--local", f"--image={image}", processes]
    # A wrapper or a script of the user's own was given to sbatch.
    names = [name for name in ("partition", "qos", "account") if os.environ.get(f"SLURM_JOB_{name.upper()}")]
    place = [f"--{name}={os.environ[f'SLURM_JOB_{name.upper()}']}" for name in names]
    return ["submit", f"--image={image}", *place, f"--nodes={layout.nodes}", processes]
