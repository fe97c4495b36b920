"""The cache of indexes on disk. Each is named by what it was made from, built once, and opened as a memory map."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from oellm.data.store.manifest import CACHE_FOLDER
from oellm.data.store.mapping import map_file
from oellm.data.store.output import explaining_full_disk
from oellm.errors import UserError
from oellm.files import FORMAT_VERSION, aside, remove_stale_drafts, sha256_json, sync, user_cache
from oellm.locks import locked

Arrays = dict[str, np.ndarray]


def cache_folders(data_folder: Path, chosen: str | None) -> list[Path]:
    """Return the folders in which to look for an index. The last one is where to write."""
    beside = data_folder / CACHE_FOLDER
    if chosen:
        return [beside, Path(chosen).expanduser().absolute()]
    if os.access(beside if beside.exists() else data_folder, os.W_OK | os.X_OK):
        return [beside]
    return [beside, user_cache() / "data"]


def make_cache_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        reason = None if os.access(folder, os.W_OK) else "it is read-only"
    except OSError as error:
        reason = error.strerror
    if reason:
        raise UserError(
            f"Cannot write the data's index to {folder}: {reason}. "
            "Set data.cache_dir to a folder that every node can reach."
        )


def cached_arrays(folders: list[Path], kind: str, key: Any, build: Callable[[], Arrays]) -> Path:
    """Return the folder of `.npy` files for `key`. Of many processes that ask at once, one builds it."""
    name = f"{kind}-v{FORMAT_VERSION}-{sha256_json(key)[:24]}"
    remove_stale_drafts(folders[-1] / name)  # Also of other indexes, which may never be asked for again.
    for folder in folders:
        for built in (folder / name, folder / own_name(name)):
            if os.access(built, os.R_OK | os.X_OK):
                return built
    target = folders[-1] / name
    make_cache_folder(target.parent)
    with explaining_full_disk(target.parent), locked(target.with_name(f"{name}.lock")):
        if target.exists() and not os.access(target, os.R_OK | os.X_OK):
            target = target.with_name(own_name(name))
        if not target.exists():
            _build_aside(target, build)
            for abandoned in target.parent.glob(f".{target.name}.*.partial"):  # By a builder on any node.
                shutil.rmtree(abandoned, ignore_errors=True)
    return target


def own_name(name: str) -> str:
    """Return the name for this user's copy of an entry that a colleague's umask has closed to others."""
    return f"{name}-user{os.getuid()}"


def _build_aside(target: Path, build: Callable[[], Arrays]) -> None:
    draft = aside(target)
    try:
        draft.mkdir()
        for column, array in build().items():
            save_array(draft, column, array)
        draft.rename(target)
    except OSError:
        if not target.exists():  # Otherwise a rival won, whose lock this node did not see.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def save_array(folder: Path, column: str, array: np.ndarray) -> None:
    """Write a `.npy` file. `np.save` would raise an error without a number on a full disk."""
    array = np.ascontiguousarray(array)
    with (folder / f"{column}.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)
    sync(folder / f"{column}.npy")


def open_array(folder: Path, column: str) -> np.ndarray:
    """Map a `.npy` file. `np.load` would hold a file handle for every array of every source."""
    path = folder / f"{column}.npy"
    try:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            return map_file(path, "uint8")[file.tell() :].view(dtype).reshape(shape)
    except (ValueError, TypeError, FileNotFoundError) as error:
        raise UserError(f"The index {folder} is damaged ({error}). Remove it, and it is built again.") from None
