"""A user's packages for an image: resolved against the stack, locked beside their file, and made into wheels."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from oellm import console
from oellm.cluster.image.added_lock import Locked, lock_path, read_added_lock, write_added_lock
from oellm.cluster.image.image_pip import ImagePip, PipError
from oellm.cluster.image.stacks import Pin, read_lock, transformers_lock
from oellm.cluster.image.target import Target
from oellm.cluster.image.wheels import fetch_wheels
from oellm.config.toml_file import read_text
from oellm.errors import UserError
from oellm.files import sha256_file, sha256_json

_SOURCE_OPTION = re.compile(r"^\s*(?:-i|--index-url|--extra-index-url|--trusted-host|--no-index)\b.*", re.MULTILINE)
_FIND_LINKS = re.compile(r"^\s*(?:-f|--find-links)[\s=]*(\S+)", re.MULTILINE)
_INCLUDED = re.compile(r"^\s*(?:-r|--requirement)[\s=]*(\S+)", re.MULTILINE)
_LOGIN = re.compile(r"^[^#\n]*?://([^/\s]+)@([^/\s]+)/", re.MULTILINE)
_CONSTRAINT = re.compile(r"requested \(constraint\) ([\w.-]+)==")
# pip leaves a user's own build of a locked version out of its report, and the user would think that they had it.
_PASSED_OVER = re.compile(r"(\S+) is already installed with the same version as the provided wheel")
_NOT_IN_THE_LOCK = ("oellm", "pip")
_SHOWN_LINES = 15
_HOW_TO_KEEP = "The image's own packages stay as they are locked: leave that line out, or ask for a release that fits."


@dataclass(frozen=True)
class Added:
    locked: Locked
    wheel: Path


def add_packages(requirements: Path, target: Target, pip: ImagePip, cache: Path) -> list[Added]:
    path = lock_path(requirements, target)
    with tempfile.TemporaryDirectory(dir=pip.scratch, prefix="oellm-") as name:
        console.note(f"Resolving {requirements.name} against the {target.stack.name} stack.")
        packages = _resolve(requirements, target, read_added_lock(path), pip, Path(name))
        added = [Added(each, _wheel(each, requirements, target, pip, Path(name), cache)) for each in packages]
    _require_no_overlap(added, fetch_wheels(target.pins(), target.architecture, cache / "wheels"))
    write_added_lock(path, packages, requirements, target)
    listing = ", ".join(f"{package.name} {package.version}" for package in packages)
    if packages:
        console.note(f"Adding {listing}.")
    else:
        console.note(f"{requirements.name} asks for nothing that the image lacks.")
    return added


def stage_added(stage: Path, added: list[Added]) -> dict[str, Any]:
    """Stage the wheels, and return what the image records of them. That has no URL, since one may hold a login."""
    record = {}
    pins = []
    for each in added:
        package = each.locked
        wheel_hash = sha256_file(each.wheel)
        (stage / "added").mkdir(exist_ok=True)
        (stage / "added" / each.wheel.name).symlink_to(each.wheel)
        pins.append(Pin(package.name, each.wheel.name.split("-")[1], (wheel_hash,)))
        record[package.name] = {"version": package.version, "sha256": package.sha256 or wheel_hash}
        if package.commit:
            record[package.name]["commit"] = package.commit
    if pins:
        (stage / "added.txt").write_text("".join(f"{pin}\n" for pin in pins))
    return record


def _resolve(requirements: Path, target: Target, earlier: list[Locked], pip: ImagePip, folder: Path) -> list[Locked]:
    """Ask pip what it would install. The `earlier` lock's versions stay, as far as the requirements allow."""
    ours = {pin.name: pin.version for pin in target.pins()}
    # Unless Transformers is held too, pip goes back to one so old that it says nothing of tokenizers.
    held = {pin.name: pin.version for pin in read_lock(transformers_lock(target.architecture))}
    ours["transformers"] = held["transformers"]
    # A locked version that conflicts with the requirements is dropped from these, and pip is asked again.
    kept = {package.name: package.version for package in earlier if not package.url}
    constraints = folder / "constraints.txt"
    report = folder / "report.json"
    while True:
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in {**kept, **ours}.items()))
        try:
            said = pip.run(folder, "install", "--dry-run", f"--report={report}", "-c", constraints, "-r", requirements)
            break
        except PipError as error:
            in_the_way = {str(canonicalize_name(name)) for name in _CONSTRAINT.findall(error.output)}
            if not in_the_way & kept.keys():
                raise _refusal(requirements, error, {name: ours[name] for name in in_the_way & ours.keys()}) from None
            kept = {name: version for name, version in kept.items() if name not in in_the_way}
    packages = [Locked.from_report(entry) for entry in json.loads(report.read_bytes())["install"]]
    passed_over = [canonicalize_name(name) for name in _PASSED_OVER.findall(said)]
    for name in [package.name for package in packages] + passed_over:
        if name in ours or name in _NOT_IN_THE_LOCK:
            raise UserError(f"{requirements} would replace the image's {name}. {_HOW_TO_KEEP}")
    by_request = {package.request(): package for package in earlier if package.sha256 or package.commit}
    # A package that is asked for as before keeps its locked hash or commit.
    packages = [by_request.get(package.request(), package) for package in packages]
    return sorted(packages, key=lambda package: package.name)


def _refusal(requirements: Path, error: PipError, in_the_way: dict[str, str]) -> UserError:
    output = error.output
    if causes := re.search(r"The conflict is caused by:\n((?: +.*\n)+)", output):
        said = "".join(line for line in causes[1].splitlines(keepends=True)[-_SHOWN_LINES:] if "constraint" not in line)
    else:
        lines = [line for line in output.splitlines() if line.strip() and "already satisfied" not in line]
        said = "".join(f"    {line}\n" for line in lines[-_SHOWN_LINES:])
    if in_the_way.keys() & {"transformers", "tokenizers"} and "transformers" in said.lower():
        problem = "needs Transformers, which cannot be installed beside tokenizers 1.0"
        return UserError(f"{requirements} {problem}:\n{said}The image has it in a folder of its own. Leave it out.")
    if in_the_way:
        versions = " and ".join(f"{name} {version}" for name, version in sorted(in_the_way.items()))
        return UserError(f"{requirements} does not fit the image's {versions}:\n{said}{_HOW_TO_KEEP}")
    return UserError(f"pip cannot install {requirements}:\n{said.rstrip()}")


def _wheel(package: Locked, requirements: Path, target: Target, pip: ImagePip, folder: Path, cache: Path) -> Path:
    """Fetch or build a package's wheel, by the lock's hash. It is kept, since a compiler may not repeat itself."""
    stored = cache / "added" / sha256_json([package.requirement(), target.labels()["lock_sha256"]])[:24]
    is_fixed = package.sha256 or package.commit  # A folder's content may have changed.
    if not (is_fixed and any(stored.glob("*.whl"))):
        wanted = folder / "wanted.txt"
        made = folder / "made"
        wanted.write_text(_asking_for(package, requirements))
        try:
            pip.run(folder, "wheel", "--no-deps", f"--wheel-dir={made}", "-r", wanted)
        except PipError as error:
            raise _refusal(requirements, error, {}) from None
        shutil.rmtree(stored, ignore_errors=True)
        stored.parent.mkdir(exist_ok=True)
        shutil.move(made, cache / ".build-wheel")  # It may come from another disk, and so be cut short.
        (cache / ".build-wheel").rename(stored)
    return next(stored.glob("*.whl"))


def _asking_for(package: Locked, requirements: Path) -> str:
    """Write a requirements file for this package alone, with the indexes and logins that the user's files give."""
    lines = []
    requirement = package.requirement()
    if package.commit:  # After a name, the image's pip refuses a repository on this machine.
        requirement = requirement.partition(" @ ")[2]
    for file, text in _with_included(requirements):
        lines += _SOURCE_OPTION.findall(text)
        for link in _FIND_LINKS.findall(text):
            beside = file.parent / link
            lines.append(f"--find-links {beside.as_uri() if beside.exists() else link}")
        for login, host in _LOGIN.findall(text):
            requirement = requirement.replace(f"://{host}/", f"://{login}@{host}/")
    return "\n".join([*lines, requirement, ""])


def _with_included(file: Path) -> Iterator[tuple[Path, str]]:
    """Yield this file and those that it includes, with their texts. pip has read them, so they form no circle."""
    text = read_text(file)
    yield file, text
    for name in _INCLUDED.findall(text):
        if (file.parent / name).is_file():
            yield from _with_included(file.parent / name)


def _require_no_overlap(added: list[Added], stack_wheels: list[Path]) -> None:
    """A fork under another name, such as pytorch-triton, would overwrite the files of a locked package."""
    owners: dict[str, str] = {}
    checksums: dict[str, int] = {}
    for wheel in stack_wheels:
        contents = _contents(wheel)
        owners |= dict.fromkeys(contents, wheel.name.split("-")[0])
        checksums |= contents
    for each in added:
        for name, checksum in _contents(each.wheel).items():
            if name.startswith("oellm/") or checksums.get(name, checksum) != checksum:
                owner = owners.get(name, "oellm")
                raise UserError(f"{each.locked.name} would overwrite {name} of the image's {owner}. Leave it out.")


def _contents(wheel: Path) -> dict[str, int]:
    """Give the checksums of a wheel's code. Many wheels put stray READMEs and tests under the same names."""
    with zipfile.ZipFile(wheel) as archive:
        files = {file.filename: file.CRC for file in archive.infolist() if file.filename.endswith((".py", ".so"))}
    return {name: checksum for name, checksum in files.items() if not name.startswith(("test/", "tests/"))}
