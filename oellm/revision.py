"""The commit that the running code comes from."""

from __future__ import annotations

import json
import shutil
import subprocess
from dataclasses import dataclass

from oellm.places import ASSETS, BESIDE, IS_CHECKOUT, PACKAGE

_FIRST_ZIP_SECOND = 315532800


@dataclass(frozen=True)
class Revision:
    commit: str  # Ends in "-dirty" where the files differ from it.
    time: int


def revision() -> Revision:
    if IS_CHECKOUT and (ASSETS / ".git").exists() and (head := _git("log", "-1", "--format=%H %ct")):
        commit, time = head.split()[-2:]
        is_dirty = _git("status", "--porcelain", "--", "oellm", *BESIDE)
        return Revision(commit + ("-dirty" if is_dirty else ""), int(time))
    # pip notes the commit of a package that it took from a git URL.
    notes = next(PACKAGE.parent.glob("oellm-*.dist-info/direct_url.json"), None)
    origin = json.loads(notes.read_bytes()) if notes else {}
    return Revision(origin.get("vcs_info", {}).get("commit_id", "unknown"), _FIRST_ZIP_SECOND)


def _git(*arguments: str) -> str:
    if not shutil.which("git"):
        return ""
    return subprocess.run(["git", "-C", str(ASSETS), *arguments], capture_output=True, text=True).stdout.strip()
