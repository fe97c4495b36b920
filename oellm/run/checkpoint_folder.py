"""Which checkpoints a run has, and whether they are whole. Torch-free.

A checkpoint is written under a hidden name and renamed once `checkpoint.json` describes every file,
so `step-N` is complete unless it was damaged later.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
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
    """The state of a run, beside its weights and moments."""

    cursor: Cursor = field(default_factory=Cursor)
    tokens: int = 0
    schedule_start: int = 0  # The step after which the schedule began.
    guard: dict[str, Any] = field(default_factory=dict)
    parent: dict[str, Any] | None = None  # The checkpoint that the run branched from.


@dataclass(frozen=True)
class Saved:
    path: Path
    progress: Progress
    settings: dict[str, Any]  # The resolved job, by dotted key.
    identity: dict[str, Any]  # Of the tokenizer and of each source.
    weights: Mapping[str, Sequence[int]]  # Each parameter's size.
    files: dict[str, dict[str, Any]]
    is_timed: bool = False  # Only `checkpoint.interval_minutes` asked for it.
    last_before_cooldown: int | None = None  # That step of its schedule.

    @property
    def cursor(self) -> Cursor:
        return self.progress.cursor

    @property
    def is_last_step(self) -> bool:
        return self.cursor.step >= self.settings["training.steps"]

    def missing_file(self) -> str | None:
        """The damage that shows without reading the files."""
        for name, facts in self.files.items():
            if not (self.path / name).is_file() or (self.path / name).stat().st_size != facts["bytes"]:
                return f"{name} is missing or truncated"
        return None

    def damage(self, names: Collection[str]) -> str | None:
        for name in names:
            path = self.path / name
            if not path.is_file() or path.stat().st_size != self.files[name]["bytes"]:
                return f"{name} is missing or truncated"
            if sha256_file(path) != self.files[name]["sha256"]:
                return f"{name} does not have its checksum"
        return None


def step_folders(folder: Path) -> list[Path]:
    """The newest first."""
    paths = [path for path in folder.glob("step-*") if _STEP.fullmatch(path.name)]
    return sorted(paths, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def read_saved(path: Path) -> Saved | None:
    """None where the description is missing or damaged."""
    try:
        record = read_record(path / DESCRIPTION)
        progress = Progress(**{**record["progress"], "cursor": Cursor.from_record(record["progress"]["cursor"])})
        saved = Saved(path, progress, record["settings"], record["identity"], record["weights"], record["files"])
        saved = replace(
            saved, **{name: record[name] for name in ("is_timed", "last_before_cooldown") if name in record}
        )
    except NewerFormatError:
        raise
    except (FileNotFoundError, NotADirectoryError, UserError, KeyError, TypeError):
        return None
    is_misnamed = _STEP.fullmatch(path.name) and step_of(path) != saved.cursor.step
    return saved if record.pop("sha256", None) == sha256_json(record) and not is_misnamed else None


def newest_saved(folder: Path) -> Saved | None:
    return next(filter(None, map(read_saved, step_folders(folder))), None)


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
    record = {key: value for key, value in asdict(draft).items() if key != "path"}
    write_record(draft.path / DESCRIPTION, {**record, "sha256": sha256_json(record)})
    sync(draft.path)
    if os.path.lexists(final := draft.path.with_name(f"step-{draft.cursor.step}")):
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
