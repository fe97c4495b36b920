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
_IMAGE_FOLDERS = {
    *map(Path, ("/", "/bin", "/etc", "/lib", "/lib64", "/opt", "/run", "/sbin", "/usr", "/var")),
    *(Path("/usr", name) for name in ("bin", "include", "lib", "lib64", "local", "sbin", "share")),
}
_UNSAFE = re.compile(r"[^\w./+@= -]")  # `--bind` splits at commas and colons, and knows quotes.


def folders_to_bind(paths: Iterable[Path], surroundings: Iterable[Path] = ()) -> list[Path]:
    """List folders that cover each path, what lies directly in it, and every symbolic link on the way to either.

    `surroundings` are covered too, but the links in them may lead anywhere and are not followed.
    """
    needed = {folder for path in surroundings for folder in _folders_on_the_way(path)}
    for path in set(paths) - _IMAGE_FOLDERS:
        needed.update(_folders_on_the_way(path))
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink():
                    needed.update(_folders_on_the_way(Path(entry.path)))
    outermost: list[Path] = []
    for folder in sorted(map(_bindable, needed - _IMAGE_FOLDERS)):
        if not outermost or not folder.is_relative_to(outermost[-1]):
            outermost.append(folder)
    return outermost


def _folders_on_the_way(path: Path) -> Iterator[Path]:
    """Resolve a path as Linux does. Yield the real folder of each link that is followed, and the one at the end."""
    real = Path("/")
    ahead = list(path.absolute().parts[1:])
    hops = 0
    while ahead:
        part = ahead.pop(0)
        step = real.parent if part == ".." else real / part
        if not os.path.islink(step):
            real = step
            continue
        hops += 1
        if hops > _MOST_HOPS:
            return
        yield step if real in _IMAGE_FOLDERS else real  # A link such as /scratch is bound by itself.
        target = Path(os.readlink(step))
        if target.is_absolute():
            real = Path("/")
            ahead = [*target.parts[1:], *ahead]
        else:
            ahead = [*target.parts, *ahead]
    # A file is bound with its folder, and a path that the job will create with what exists of it.
    while not os.path.isdir(real) and real.parent not in _IMAGE_FOLDERS:
        real = real.parent
    yield real


def _bindable(folder: Path) -> Path:
    """Find the nearest folder, this one or one above it, whose name `--bind` can take."""
    outer = folder
    while _UNSAFE.search(str(outer)):
        outer = outer.parent
    if outer in _IMAGE_FOLDERS:
        raise UserError(f"Apptainer cannot bind {folder}, because of a character in its name. Move or rename it.")
    return outer
