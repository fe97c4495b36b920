"""A queued branch's hold on the checkpoint that it starts from, which a parent that still trains would prune.

`parent/` in the branch's folder is the parent's run folder cut down to that one step, so it is read as any run is.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from oellm.config.job import Job
from oellm.files import aside, read_record, remove_stale_drafts, write_record
from oellm.run.checkpoint_folder import Saved, read_saved, step_folders
from oellm.run.folder import RunFolder

_ORIGIN = "origin.json"


def secure_parent(job: Job) -> None:
    """Link or copy the checkpoint that a planned job is still to start from, if that is one of oellm's."""
    run = RunFolder(job["job.dump_folder"])
    load_path = job["checkpoint.initial_load_path"]
    if not load_path or step_folders(run.checkpoints):
        return
    parent = read_saved(Path(load_path))
    if not parent or secured_parent(run, load_path):
        return
    remove_stale_drafts(run.parent)
    draft = RunFolder(aside(run.parent))
    original = RunFolder(parent.path.parent.parent)
    shutil.copytree(parent.path, draft.checkpoints / parent.path.name, copy_function=_link_or_copy)
    if original.provenance.exists():
        shutil.copyfile(original.provenance, draft.provenance)
        for folder in (original.tokenizer, original.plugins):
            if folder.is_dir():
                shutil.copytree(folder, draft.path / folder.name, copy_function=_link_or_copy)
    write_record(draft.path / _ORIGIN, {"path": load_path})
    shutil.rmtree(run.parent, ignore_errors=True)  # Of an earlier submission, which named another step.
    draft.path.rename(run.parent)


def secured_parent(run: RunFolder, load_path: str) -> Saved | None:
    """The run's copy of the checkpoint at `load_path`, if it has one."""
    origin = run.parent / _ORIGIN
    if not origin.is_file() or read_record(origin)["path"] != load_path:
        return None
    secured = read_saved(RunFolder(run.parent).checkpoints / Path(load_path).name)
    original = read_saved(Path(load_path))
    if secured and original and secured.files != original.files:  # The parent has trained that step again.
        return None
    return secured


def release_parent(run: RunFolder) -> None:
    """Remove the copy once the branch has a sound checkpoint. The small files stay, as its settings may name them."""
    if (run.parent / _ORIGIN).is_file():
        shutil.rmtree(RunFolder(run.parent).checkpoints, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or a colleague's file.
        shutil.copyfile(source, target)
