"""The folder that `oellm gather` writes for a cluster without internet: where it is, and what it holds."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from oellm.errors import UserError
from oellm.files import read_record
from oellm.places import workspace

VARIABLE = "OELLM_GATHERED"
FOLDER = "gathered"
MANIFEST = "gathered.json"
# Its subfolders.
HUB = "hub"
BENCHMARKS = "benchmarks"


def find_folder() -> Path | None:
    """Return the folder that the variable names; else the current folder or the workspace, or `gathered/` in either."""
    if chosen := os.environ.get(VARIABLE):
        folder = Path(chosen).expanduser().absolute()
        if not (folder / MANIFEST).is_file():
            raise UserError(f"{VARIABLE} names {folder}, which has no {MANIFEST}. Name the folder of `oellm gather`.")
        return folder
    for place in (Path.cwd(), workspace()):
        for folder in (place, place / FOLDER):
            if os.path.isfile(folder / MANIFEST):
                return folder
    return None


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_record(path)
    if not all(isinstance(manifest.get(name), dict) for name in ("files", "tokenizers")):
        raise UserError(f"{path} lists no files. Copy it again.")
    for name, entry in manifest["files"].items():
        is_inside = not os.path.isabs(name) and ".." not in Path(name).parts
        if not is_inside or not isinstance(entry, dict) or not {"bytes", "sha256"} <= entry.keys():
            raise UserError(f"{path} has a damaged entry for {name}. Copy it again.")
    return manifest


def part(name: str) -> Path | None:
    """Return a file or a subfolder, if it was gathered. Sizes are compared at each use, as copies get cut short."""
    folder = find_folder()
    if not folder:
        return None
    files = {file: entry for file, entry in read_manifest(folder)["files"].items() if Path(file).is_relative_to(name)}
    for file, entry in files.items():
        if problem := size_problem(folder / file, entry):
            raise UserError(f"{folder / file} {problem}. Copy {folder.name} again, and run `oellm gather --check`.")
    return folder / name if files else None


def size_problem(file: Path, entry: dict[str, Any]) -> str | None:
    if not file.is_file():
        return "is missing"
    size = file.stat().st_size
    if size != entry["bytes"]:
        return f"has {size:,} bytes, and was gathered with {entry['bytes']:,}"
    return None


def tokenizer_for(path: str) -> Path | None:
    """Return the copy of a tokenizer that a job names by its path on the machine that gathered it."""
    folder = find_folder()
    if not folder:
        return None
    copy = read_manifest(folder)["tokenizers"].get(os.path.normpath(path))
    return part(copy) if copy else None
