"""The checkpoint that a run resumes from. A run that has lost its checkpoints never starts again unasked."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from oellm.errors import UserError
from oellm.files import read_record
from oellm.run import checkpoint_folder
from oellm.run.allocations import read_allocations
from oellm.run.checkpoint_folder import Saved
from oellm.run.folder import RunFolder


def find_resume(run: RunFolder, known_damaged: Collection[Path] = ()) -> Saved | None:
    """The newest checkpoint whose files have their sizes. The ranks verify the checksums, and may fall back."""
    problems: dict[Path, str] = {}
    for path in checkpoint_folder.step_folders(run.checkpoints):
        saved = None if path in known_damaged else checkpoint_folder.read_saved(path)
        if not saved:
            problems[path] = checkpoint_folder.UNDESCRIBED
        elif problem := saved.missing_file():
            problems[path] = problem
        else:
            _refuse_shared_checkpoints(run, saved)
            return saved
    if problems:
        raise checkpoint_folder.none_is_whole(run.checkpoints, problems)
    _refuse_lost_checkpoints(run)
    return None


def _refuse_shared_checkpoints(run: RunFolder, saved: Saved) -> None:
    """A copy of a run whose checkpoint/ is a link would save into the original, and prune it."""
    original = RunFolder(saved.settings["job.dump_folder"])
    if not os.path.isdir(original.checkpoints) or original.path.samefile(run.path):
        return
    if original.checkpoints.samefile(run.checkpoints):
        raise UserError(
            f"{run.checkpoints} leads to the checkpoints of another run, {original.path}. "
            "Replace the link by a copy of them, or start from them with checkpoint.initial_load_path."
        )


def _refuse_lost_checkpoints(run: RunFolder) -> None:
    if run.checkpoints.is_symlink() and not run.checkpoints.exists():
        raise UserError(
            f"{run.checkpoints} is a link to {os.readlink(run.checkpoints)}, which is not there. "
            "Mount or restore the checkpoints, or give a new job.dump_folder to train from the start."
        )
    if step := _step_once_saved(run):
        raise UserError(
            f"{run.path} has trained and saved step {step}, and its checkpoints are gone from {run.checkpoints}. "
            "Restore them, or give a new job.dump_folder to train from the start."
        )


def _step_once_saved(run: RunFolder) -> int | None:
    """A step that the run is known to have saved."""
    if run.last_save.exists():
        return read_record(run.last_save)["step"]
    # That file may have been purged too, and the first release did not write it. The other records also tell.
    allocations = read_allocations(run)
    if not allocations:
        return None
    first = allocations[0]
    last = allocations[-1]
    resumed_at = last["cursor"]["step"]
    if resumed_at > first["cursor"]["step"] and last["parent"] == first["parent"]:
        return resumed_at
    return _step_saved_by(last, run)


def _step_saved_by(allocation: dict[str, Any], run: RunFolder) -> int | None:
    """A step that the run's last allocation must have saved, to judge by how far it trained."""
    settings = allocation["settings"]
    start = allocation["cursor"]["step"]
    latest_line = next(run.read_latest_metrics(), None)
    reached = latest_line["step"] if latest_line else 0
    if not settings["checkpoint.enable"] or reached <= start:
        return None
    if run.read_status().get("state") == "finished":
        return reached
    interval = settings["checkpoint.interval"]
    saved = (reached - 1) // interval * interval  # Training continues only after a save has ended.
    if settings["checkpoint.async_mode"] != "disabled":  # Then the last one may still have been running.
        saved -= interval
    return saved if saved > start else None
