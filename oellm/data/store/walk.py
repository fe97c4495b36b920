"""Searches folders and patterns. Links are followed, but no folder is entered twice, so loops end."""

from __future__ import annotations

import glob
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath


def natural_order(path: PurePath) -> list[tuple[int, int, str]]:
    """Return a sort key that puts `part2` before `part10`, in every locale."""
    parts = re.split(r"([0-9]+)", str(path))
    return [(0, int(part), part) if number % 2 else (1, 0, part) for number, part in enumerate(parts)]


def walk(top: Path, stops_at: Callable[[Path], bool] = lambda _: False) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder from `top` on with its files, but no hidden ones. It goes no deeper where it `stops_at`.

    Linked folders come last, so a folder with several names is found under its own.
    """
    seen = set(top.resolve().parents)  # A link that leads upwards would bring in all the neighbours of `top`.
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        real_folder = folder.resolve()
        if real_folder in seen:
            continue
        seen.add(real_folder)
        with os.scandir(folder) as listing:
            entries = sorted((entry for entry in listing if not entry.name.startswith(".")), key=lambda e: e.name)
        subfolders = [Path(entry) for entry in entries if _is_folder(entry)]
        yield folder, [Path(entry) for entry in entries if not _is_folder(entry)]
        if not stops_at(folder):
            waiting.extendleft(path for path in reversed(subfolders) if not path.is_symlink())
            waiting.extend(path for path in subfolders if path.is_symlink())


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # `is_dir` spares a call for each file, but raises for a link to itself.
    if entry.is_symlink():
        return os.path.isdir(entry)
    return entry.is_dir()


def is_pattern(path: PurePath) -> bool:
    return any(character in str(path) for character in "*?[")


def fixed_part(pattern: Path) -> Path:
    """Return the folder that holds all matches of a pattern."""
    while is_pattern(pattern):
        pattern = pattern.parent
    return pattern


def matches(pattern: str) -> list[Path]:
    """Return what `glob` would with `**`, but without following looping links for ever."""
    parts = PurePath(pattern).parts
    if "**" not in parts:
        return sorted(map(Path, glob.glob(pattern)), key=natural_order)
    place = parts.index("**")
    rest = parts[place + 1 :]
    found = set()
    for top in filter(Path.is_dir, matches(str(PurePath(*parts[:place])))):
        for folder, files in walk(top):
            if rest:
                found.update(matches(os.path.join(glob.escape(str(folder)), *rest)))
            else:
                found.update(files)
    return sorted(found, key=natural_order)


def identity(path: Path) -> object:
    """Return a value that is equal for all the names of one file, be they symbolic or hard links."""
    if not os.path.exists(path):
        return path
    status = path.stat()
    # Some network file systems make up inode numbers, so these count only where there are hard links.
    if status.st_nlink > 1:
        return (status.st_dev, status.st_ino, status.st_size)
    return path.resolve()
