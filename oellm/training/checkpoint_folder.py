"""Which checkpoints a run has, whether they are whole, and which to keep. Torch-free.

A checkpoint is written under a hidden name and renamed once `checkpoint.json` describes every file,
so `step-N` is complete unless it was damaged later.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from oellm.data.mixing import Cursor
from oellm.errors import UserError
from oellm.files import NewerFormatError, aside, read_record, sha256_file, sha256_json, sync, write_record

DESCRIPTION = "checkpoint.json"


@dataclass(frozen=True)
class Saved:
    path: Path
    cursor: Cursor
    tokens: int
    settings: dict[str, Any]  # The resolved job, by dotted key.
    identity: dict[str, Any]  # Of the tokenizer and of each source.
    files: dict[str, dict[str, Any]]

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
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(paths, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def read_saved(path: Path) -> Saved | None:
    """None where the description is missing or damaged."""
    try:
        record = read_record(path / DESCRIPTION)
        cursor = Cursor.from_record(record["cursor"])
        saved = Saved(path, cursor, record["tokens"], record["settings"], record["identity"], record["files"])
    except NewerFormatError:
        raise
    except (FileNotFoundError, NotADirectoryError, UserError, KeyError, TypeError):
        return None
    return saved if record.pop("sha256", None) == sha256_json(record) and cursor.step == step_of(path) else None


def newest_saved(folder: Path) -> Saved | None:
    return next(filter(None, map(read_saved, step_folders(folder))), None)


def draft_folder(folder: Path, step: int) -> Path:
    return folder / f".step-{step}.partial"


def describe_file(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "sha256": sha256_file(path)}


def publish(draft: Saved) -> None:
    record = {key: value for key, value in asdict(draft).items() if key != "path"}
    write_record(draft.path / DESCRIPTION, {**record, "sha256": sha256_json(record)})
    sync(draft.path)
    draft.path.rename(draft.path.with_name(f"step-{draft.cursor.step}"))
    sync(draft.path.parent)


def remove_drafts(folder: Path) -> None:
    for path in folder.glob(".step-*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def set_aside(path: Path) -> Path:
    """Free a damaged checkpoint's name for the run's next save, and keep what is left of it."""
    taken = len(list(path.parent.glob(f"damaged-*-{path.name}")))
    return path.rename(path.with_name(f"damaged-{taken + 1}-{path.name}"))


def prune(folder: Path, keep_latest: int, spared_steps: Collection[int]) -> None:
    """Only checkpoints that we described count, and only they are ever removed."""
    ours = [path for path in step_folders(folder) if step_of(path) not in spared_steps and read_saved(path)]
    for path in ours[keep_latest:] if keep_latest else []:
        shutil.rmtree(path.rename(aside(path)))  # Renamed first: a kill must not leave half a `step-N`.
