"""oellm's own wheel, made from the code that is running, and the commit that it comes from."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from oellm.cluster.assets import ASSETS, IS_CHECKOUT, PACKAGE

# What the wheel holds beside the package, as pyproject.toml lists it.
_BESIDE = ("containers", "entrypoints", "recipes", "slurm", "user/example", "pyproject.toml", "README.md", "LICENSE")
_FIRST_ZIP_SECOND = 315532800


@dataclass(frozen=True)
class Revision:
    commit: str  # Ends in "-dirty" where the files differ from it.
    time: int


def build_wheel(folder: Path) -> Path:
    """The same bytes for the same files, from a checkout and from an installed package alike."""
    from hatchling.builders.wheel import WheelBuilder

    with tempfile.TemporaryDirectory() as scratch:
        source, litter = Path(scratch), shutil.ignore_patterns("__pycache__", ".*", "*~", "assets")
        shutil.copytree(PACKAGE, source / "oellm", ignore=litter)
        for name in _BESIDE:
            if (ASSETS / name).is_dir():
                shutil.copytree(ASSETS / name, source / name, ignore=litter)
            elif (ASSETS / name).exists():
                shutil.copyfile(ASSETS / name, source / name)
        for path in source.rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)
        (wheel,) = WheelBuilder(scratch).build(directory=str(folder), versions=["standard"])
    return Path(wheel)


def revision() -> Revision:
    if IS_CHECKOUT and (ASSETS / ".git").exists() and (head := _git("log", "-1", "--format=%H %ct")):
        commit, time = head.split()[-2:]
        is_dirty = _git("status", "--porcelain", "--", "oellm", *_BESIDE)
        return Revision(commit + ("-dirty" if is_dirty else ""), int(time))
    # pip notes the commit of a package that it took from a git URL.
    notes = next(PACKAGE.parent.glob("oellm-*.dist-info/direct_url.json"), None)
    origin = json.loads(notes.read_bytes()) if notes else {}
    return Revision(origin.get("vcs_info", {}).get("commit_id", "unknown"), _FIRST_ZIP_SECOND)


def _git(*arguments: str) -> str:
    if not shutil.which("git"):
        return ""
    return subprocess.run(["git", "-C", str(ASSETS), *arguments], capture_output=True, text=True).stdout.strip()
