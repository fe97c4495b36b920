"""Which code is running: the installed packages, the image, and the commit and files of oellm itself."""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from oellm import __version__
from oellm.files import read_record
from oellm.places import ASSETS, BESIDE, IS_CHECKOUT, PACKAGE

IMAGE_RECORD = Path(sys.prefix).parent / "oellm-image.json"  # Beside the image's Python environment.
DEV_VARIABLE = "OELLM_DEV"  # Names the working copy that lies over the image's package.
FIRST_ZIP_SECOND = 315532800  # 1 January 1980, the earliest time that a wheel can hold.
_SOURCE_SUFFIXES = (".py", ".toml", ".json", ".in", ".css")  # Of a new file in the package, before git knows it.
_LITTER_SUFFIXES = (".pyc", ".sif", ".out", ".err", ".log", ".orig", "~")
# A definition says how an image is made and is no part of it, so that swapping its base changes nothing else.
_PATHSPEC = ("--", "oellm", *BESIDE, ":(exclude)containers/*.def")


def installed_packages() -> dict[str, str]:
    return dict(sorted({d.metadata["Name"].lower(): d.version for d in metadata.distributions()}.items()))


def image_record() -> dict[str, Any] | None:
    """What the image says of its own build, or None outside an image."""
    return read_record(IMAGE_RECORD) if IMAGE_RECORD.is_file() else None


def versions() -> dict[str, Any]:
    found: dict[str, Any] = {"oellm": __version__, "python": platform.python_version()}
    for name in ("torch", "torchtitan", "tokenizers"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    image = image_record()
    return {**found, "digest": image and image["digest"], "image": image, "dev": os.environ.get(DEV_VARIABLE)}


@dataclass(frozen=True)
class Revision:
    """A commit of oellm, and its time."""

    commit: str  # Ends in "-dirty" where the files differ from it.
    time: int


def revision() -> Revision:
    head = _git("log", "-1", "--format=%H %ct")
    if head:
        commit, time = head.split()[-2:]
        is_dirty = _git("status", "--porcelain", "--untracked-files=no", *_PATHSPEC) or _new_sources()
        return Revision(commit + ("-dirty" if is_dirty else ""), int(time))
    return Revision(_installed_commit(), FIRST_ZIP_SECOND)


def _installed_commit() -> str:
    """The commit that pip recorded, if it took oellm from a git URL."""
    for distribution in metadata.distributions(name="oellm", path=[str(PACKAGE.parent)]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if "vcs_info" in origin:
            return origin["vcs_info"]["commit_id"]
    return "unknown"


def source_files() -> dict[str, Path]:
    """oellm's own files, by their names in a checkout. A user's jobs, logs and images there are left out."""
    tracked = _listed("--cached")
    if tracked:
        files = {name: ASSETS / name for name in (*tracked, *_new_sources())}
    else:
        beside = [path for name in BESIDE for path in (ASSETS / name, *(ASSETS / name).rglob("*"))]
        files = {str(path.relative_to(ASSETS)): path for path in beside if path.suffix != ".def"}
        files |= {str(path.relative_to(PACKAGE.parent)): path for path in PACKAGE.rglob("*")}
    return {name: path for name, path in sorted(files.items()) if path.is_file() and not _is_litter(name)}


def _is_litter(name: str) -> bool:
    return "/." in name or name.endswith(_LITTER_SUFFIXES) or name.startswith("oellm/assets/")


def _new_sources() -> list[str]:
    untracked = [name for name in _listed("--others", "--exclude-standard") if not _is_litter(name)]
    return [name for name in untracked if name.startswith("oellm/") and name.endswith(_SOURCE_SUFFIXES)]


def _listed(*options: str) -> list[str]:
    return [name for name in _git("ls-files", "-z", *options, *_PATHSPEC).split("\0") if name]


def _git(*arguments: str) -> str:
    """What git prints, and nothing where there is no repository or no git."""
    if not IS_CHECKOUT or not (ASSETS / ".git").exists() or not shutil.which("git"):
        return ""
    return subprocess.run(["git", "-C", str(ASSETS), *arguments], capture_output=True, text=True).stdout.strip()
