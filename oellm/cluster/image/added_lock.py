"""The lock of a user's packages. It lies beside their requirements file, in the same syntax."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from oellm import console
from oellm.cluster.image.target import Target
from oellm.config.toml_file import read_text
from oellm.errors import UserError
from oellm.files import write_text

_HASH = r"(?: --hash=sha256:(?P<sha256>[0-9a-f]{64}))?"
_FROM_AN_INDEX = re.compile(rf"(?P<name>[\w.-]+)==(?P<version>\S+){_HASH}")
_FROM_A_URL = re.compile(
    rf"(?P<name>[\w.-]+) @ (?P<url>\S+?)(?:@(?P<commit>[0-9a-f]{{40}}))?(?:#subdirectory=(?P<subdirectory>\S+))?{_HASH}"
    r" +# (?P<version>[^\s,]+)(?:, from (?P<revision>\S+))?"
)


@dataclass(frozen=True)
class Locked:
    """One package of a user's lock, with all that is needed to fetch the same bytes again."""

    name: str
    version: str
    sha256: str | None = None  # Of the wheel or the archive of sources. A repository or a folder has none.
    url: str | None = None  # None for a package of an index, so that any mirror can serve it.
    subdirectory: str | None = None
    revision: str | None = None  # The branch or tag that the user named.
    commit: str | None = None

    @staticmethod
    def from_report(entry: dict[str, Any]) -> Locked:
        """Read an entry of `pip install --report`. pip has taken any login out of its URL."""
        name = canonicalize_name(entry["metadata"]["name"])
        version = entry["metadata"]["version"]
        origin = entry["download_info"]
        algorithm, _, digest = origin.get("archive_info", {}).get("hash", "").partition("=")
        sha256 = digest if algorithm == "sha256" else None
        if not entry["is_direct"] and "archive_info" in origin:
            return Locked(name, version, sha256)
        if vcs := origin.get("vcs_info"):
            return Locked(
                name,
                version,
                url=f"{vcs['vcs']}+{origin['url']}",
                subdirectory=origin.get("subdirectory"),
                revision=vcs.get("requested_revision"),
                commit=vcs["commit_id"],
            )
        return Locked(name, version, sha256, origin["url"], origin.get("subdirectory"))

    def request(self) -> tuple[str | None, ...]:
        """What the user asked for. While this stays the same, so do the hash and the commit."""
        if self.commit:
            return (self.name, self.url, self.subdirectory, self.revision)
        return (self.name, self.url, self.version)

    def requirement(self) -> str:
        text = f"{self.name} @ {self.url}" if self.url else f"{self.name}=={self.version}"
        if self.commit:
            text += f"@{self.commit}"
        if self.subdirectory:
            text += f"#subdirectory={self.subdirectory}"
        if self.sha256:
            text += f" --hash=sha256:{self.sha256}"
        return text

    def line(self) -> str:
        if not self.url:
            return self.requirement()
        line = f"{self.requirement()}  # {self.version}"
        if self.revision:
            line += f", from {self.revision}"
        return line


def lock_path(requirements: Path, target: Target) -> Path:
    return requirements.with_name(f"{requirements.stem}.{target.stack.name}-{target.architecture}.lock")


def read_added_lock(path: Path) -> list[Locked]:
    if not path.exists():
        return []
    packages = []
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if found := _FROM_AN_INDEX.fullmatch(line) or _FROM_A_URL.fullmatch(line):
            packages.append(Locked(**found.groupdict()))
        elif line and not line.startswith("#"):
            raise UserError(f"{path}, line {number}: `oellm build` did not write this. Remove the line, or the file.")
    return packages


def write_added_lock(path: Path, packages: list[Locked], requirements: Path, target: Target) -> None:
    title = f"# {requirements.name} for {target.stack.name} on {target.architecture}. `oellm build` writes this file."
    text = "\n".join([title, "# Remove a line to get a newer release.", *(each.line() for each in packages), ""])
    if path.exists() and read_text(path) == text:
        return
    try:
        write_text(path, text)
    except OSError as error:
        console.warn(f"Cannot write {path}: {error.strerror}. A later build may take newer releases.")
    else:
        console.note(f"Wrote {path}. Keep it with {requirements.name}.")
