"""The wheels with which pip installs oellm's login-node side on another machine, without a network."""

from __future__ import annotations

import email
import subprocess
import sys
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from oellm.cluster.container.credentials import redact
from oellm.cluster.image.wheels import platform_options
from oellm.errors import RunError

_OLDEST_GLIBC = 28  # That of RHEL 8. A wheel for it runs on any login node.


def needs_of(wheel: Path, python: str, architecture: str) -> set[str]:
    """List what a wheel requires on the login node, without the environment markers."""
    login_node = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": architecture,
        "extra": "",
    }
    with zipfile.ZipFile(wheel) as archive:
        metadata = email.message_from_bytes(archive.read(min(_metadata_files(archive), key=len)))
    requirements = map(Requirement, metadata.get_all("Requires-Dist") or [])
    return {f"{r.name}{r.specifier}" for r in requirements if not r.marker or r.marker.evaluate(login_node)}


def _metadata_files(archive: zipfile.ZipFile) -> list[str]:
    return [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]


def download_needs(own_wheel: Path, python: str, architecture: str, folder: Path) -> list[Path]:
    """Download all that `own_wheel` needs.

    pip judges a requirement's marker by this Python, whatever it is told. So what it left out is asked for by name.
    """
    wanted = needs_of(own_wheel, python, architecture)
    while True:
        for stale in folder.glob("*.whl"):
            stale.unlink()
        _download(sorted(wanted), python, architecture, folder)
        wheels = sorted(folder.glob("*.whl"))
        needs = {need for wheel in wheels for need in needs_of(wheel, python, architecture)}
        if all(_is_met(need, wheels) for need in needs - wanted):
            return wheels
        wanted |= {need for need in needs if not _is_met(need, wheels)}


def _is_met(need: str, wheels: list[Path]) -> bool:
    requirement = Requirement(need)
    versions = dict(parse_wheel_filename(wheel.name)[:2] for wheel in wheels)
    version = versions.get(canonicalize_name(requirement.name))
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _download(requirements: list[str], python: str, architecture: str, folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--implementation=cp"]
    command += [f"--python-version={python}", f"--dest={folder}"]
    command += platform_options(_OLDEST_GLIBC, architecture)
    result = subprocess.run([*command, *requirements], capture_output=True, text=True)
    if result.returncode:
        problem = redact("\n".join(result.stderr.strip().splitlines()[-5:]))
        raise RunError(
            f"pip could not fetch oellm's requirements for Python {python}:\n{problem}\n"
            "If the cluster has oellm already, pass --no-wheels."
        )
