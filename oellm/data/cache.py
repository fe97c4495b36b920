"""Indexes on disk: named by what they were made from, built once, and opened as memory maps."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from oellm.data.manifest import CACHE_FOLDER
from oellm.errors import UserError
from oellm.files import FORMAT_VERSION, aside, locked, sha256_json, sync, user_cache

Arrays = dict[str, np.ndarray]


def cache_folders(data_folder: Path, chosen: str | None) -> list[Path]:
    """Where to look. The last one is where to write."""
    beside = data_folder / CACHE_FOLDER
    if chosen:
        return [beside, Path(chosen).expanduser().absolute()]
    if os.access(beside if beside.exists() else data_folder, os.W_OK):
        return [beside]
    return [beside, user_cache() / "data"]


def make_cache_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create {folder} for the data's index: {error.strerror}. "
            "Set data.cache_dir to a folder that every node can reach."
        ) from None


def cached_arrays(folders: list[Path], kind: str, key: Any, build: Callable[[], Arrays]) -> Path:
    """The folder of `.npy` files for `key`. Of many processes that ask at once, one builds and the rest wait."""
    name = f"{kind}-v{FORMAT_VERSION}-{sha256_json(key)[:24]}"
    for folder in folders:
        if os.access(folder / name, os.R_OK | os.X_OK):
            return folder / name
    target = folders[-1] / name
    make_cache_folder(target.parent)
    with locked(target.with_name(f"{name}.lock")):
        if not target.exists():
            draft = aside(target)
            draft.mkdir()
            try:
                for column, array in build().items():
                    np.save(draft / f"{column}.npy", array)
                    sync(draft / f"{column}.npy")
                draft.rename(target)
            except OSError:
                if not target.exists():  # Otherwise a rival won, on a file system without locks.
                    raise
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return target


def open_array(folder: Path, column: str) -> np.ndarray:
    try:
        # A plain array over the map: `np.memmap` makes every slice several times slower.
        return np.asarray(np.load(folder / f"{column}.npy", mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise UserError(f"The index {folder} is damaged ({error}). Remove it, and it is built again.") from None
