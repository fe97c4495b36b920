"""Which folders of the host a container needs, so that given paths mean the same inside it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from oellm.errors import UserError

_MOST_HOPS = 40  # As in Linux.
# Binding one of these would hide the image's own.
_THE_IMAGES = {
    *map(Path, ("/", "/bin", "/etc", "/lib", "/lib64", "/opt", "/run", "/sbin", "/usr", "/var")),
    *(Path("/usr", name) for name in ("bin", "include", "lib", "lib64", "local", "sbin", "share")),
}
_UNSAFE = re.compile(r"[^\w./+@= -]")  # `--bind` splits at commas and colons, and knows quotes.


def folders_to_bind(paths: Iterable[Path], surroundings: Iterable[Path] = ()) -> list[Path]:
    """Covers each path, what lies directly in it, and every symbolic link on the way to either.

    `surroundings` are covered too, but the links in them may lead anywhere and are not followed.
    """
    needed = {station for path in surroundings for station in _stations(path)}
    for path in set(paths) - _THE_IMAGES:
        needed.update(_stations(path))
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink():
                    needed.update(_stations(Path(entry.path)))
    outermost: list[Path] = []
    for folder in sorted(map(_bindable, needed - _THE_IMAGES)):
        if not any(folder.is_relative_to(outer) for outer in outermost[-1:]):
            outermost.append(folder)
    return outermost


def _stations(path: Path) -> Iterator[Path]:
    """The real folder of each link that is followed, and the real folder at the end."""
    real, ahead, hops = Path("/"), list(path.absolute().parts[1:]), 0
    while ahead:
        part = ahead.pop(0)
        step = real.parent if part == ".." else real / part
        if not os.path.islink(step):
            real = step
            continue
        if (hops := hops + 1) > _MOST_HOPS:
            return
        yield step if real in _THE_IMAGES else real
        target = Path(os.readlink(step))
        real, ahead = (
            (Path("/"), [*target.parts[1:], *ahead]) if target.is_absolute() else (real, [*target.parts, *ahead])
        )
    # A file is bound with its folder, and a path that the job will create with what exists of it.
    while not os.path.isdir(real) and real.parent not in _THE_IMAGES:
        real = real.parent
    yield real


def _bindable(folder: Path) -> Path:
    outer = next(path for path in (folder, *folder.parents) if not _UNSAFE.search(str(path)))
    if outer in _THE_IMAGES:
        raise UserError(f"Apptainer cannot bind {folder}, because of a character in its name. Move or rename it.")
    return outer
