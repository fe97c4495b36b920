"""Which checkpoints a run has, and whether they are intact.

A checkpoint is written under a hidden name and renamed once `checkpoint.json` describes every file,
so `step-N` is complete unless it was damaged later.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from oellm.data.loading.mixing import Cursor
from oellm.errors import UserError
from oellm.files import NewerFormatError, read_record, sha256_file, sha256_json, sync, write_record

DESCRIPTION = "checkpoint.json"
_STEP = re.compile(r"step-[0-9]+")
UNDESCRIBED = f"{DESCRIPTION} is missing or damaged"


@dataclass(frozen=True)
class Progress:
    """The state of a run, beside its weights and optimizer state."""

    cursor: Cursor = field(default_factory=Cursor)
    tokens: int = 0
    schedule_start: int = 0  # The step after which the schedule began.
    guard: dict[str, Any] = field(default_factory=dict)
    parent: dict[str, Any] | None = None  # The checkpoint that the run branched from.


@dataclass(frozen=True)
class Saved:
    """A checkpoint, as its `checkpoint.json` describes it."""

    path: Path
    progress: Progress
    settings: dict[str, Any]  # The resolved job, by dotted key.
    identity: dict[str, Any]  # Of the tokenizer and of each source.
    weights: Mapping[str, Sequence[int]]  # Each parameter's shape.
    files: dict[str, dict[str, Any]]  # Each file's `bytes` and `sha256`.
    is_timed: bool = False  # Only `checkpoint.interval_minutes` asked for it.
    last_before_cooldown: int | None = None  # The last step before its schedule's cooldown, if that has one.

    @property
    def cursor(self) -> Cursor:
        return self.progress.cursor

    @property
    def is_last_step(self) -> bool:
        return self.cursor.step >= self.settings["training.steps"]

    def missing_file(self) -> str | None:
        """The damage that shows without reading the files, if there is any."""
        return self.damage(self.files, checksums=False)

    def damage(self, names: Collection[str], checksums: bool = True) -> str | None:
        """What is wrong with the first damaged one of these files, if any is."""
        for name in names:
            path = self.path / name
            if not path.is_file() or path.stat().st_size != self.files[name]["bytes"]:
                return f"{name} is missing or truncated"
            if checksums and sha256_file(path) != self.files[name]["sha256"]:
                return f"{name} does not have its checksum"
        return None


def step_folders(folder: Path) -> list[Path]:
    """The `step-N` folders, the newest first."""
    paths = [path for path in folder.glob("step-*") if _STEP.fullmatch(path.name)]
    return sorted(paths, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def read_saved(path: Path) -> Saved | None:
    """The checkpoint in a folder, or None where its description is missing or damaged."""
    try:
        record = read_record(path / DESCRIPTION)
        if record.pop("sha256", None) != sha256_json(record):
            return None
        saved = _from_record(path, record)
    except NewerFormatError:
        raise
    except (FileNotFoundError, NotADirectoryError, UserError, KeyError, TypeError):
        return None
    if _STEP.fullmatch(path.name) and step_of(path) != saved.cursor.step:  # It was renamed to another step.
        return None
    return saved


def _from_record(path: Path, record: dict[str, Any]) -> Saved:
    cursor = Cursor.from_record(record["progress"]["cursor"])
    progress = Progress(**{**record["progress"], "cursor": cursor})
    if "last_before_cooldown" in record:
        last_before_cooldown = record["last_before_cooldown"]
    else:
        last_before_cooldown = _unrecorded_last_before_cooldown(record["settings"], progress.schedule_start)
    return Saved(
        path=path,
        progress=progress,
        settings=record["settings"],
        identity=record["identity"],
        weights=record["weights"],
        files=record["files"],
        is_timed=record.get("is_timed", False),
        last_before_cooldown=last_before_cooldown,
    )


def _unrecorded_last_before_cooldown(settings: Mapping[str, Any], schedule_start: int) -> int | None:
    """For a checkpoint of the first release, by that release's schedule. It must not follow later changes of ours."""
    length = settings["lr_scheduler.lr_steps"] or settings["training.steps"] - schedule_start
    cooldown = settings["lr_scheduler.cooldown_steps"] or int(length * settings["lr_scheduler.cooldown_ratio"])
    return schedule_start + length - cooldown if cooldown else None


def newest_saved(folder: Path) -> Saved | None:
    """The newest checkpoint whose description can be read. Its other files are not checked."""
    for path in step_folders(folder):
        if saved := read_saved(path):
            return saved
    return None


def none_is_whole(folder: Path, problems: Mapping[Path, str]) -> UserError:
    listing = "; ".join(f"{path.name}: {problem}" for path, problem in problems.items())
    return UserError(
        f"No checkpoint in {folder} is whole ({listing}). "
        "Restore one, or give a new job.dump_folder to train from the start."
    )


def draft_folder(folder: Path, step: int) -> Path:
    return folder / f".step-{step}.partial"


def describe_file(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "sha256": sha256_file(path)}


def publish(draft: Saved) -> None:
    """Describe a draft whose files are written, and give it its final name."""
    record = {key: value for key, value in asdict(draft).items() if key != "path"}
    write_record(draft.path / DESCRIPTION, {**record, "sha256": sha256_json(record)})
    sync(draft.path)
    final = draft.path.with_name(f"step-{draft.cursor.step}")
    if os.path.lexists(final):
        set_aside(final)
    draft.path.rename(final)
    sync(draft.path.parent)


def remove_drafts(folder: Path) -> None:
    for path in folder.glob(".step-*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def set_aside(path: Path) -> Path:
    """Free a damaged checkpoint's name for the run's next save, and keep what is left of it."""
    taken = len(list(path.parent.glob(f"damaged-*-{path.name}")))
    return path.rename(path.with_name(f"damaged-{taken + 1}-{path.name}"))
