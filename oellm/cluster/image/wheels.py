"""Fetch a lock's wheels on the host, whose pip knows the site's proxies, mirrors and certificates."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from oellm import console
from oellm.cluster.container.credentials import redact
from oellm.cluster.image.stacks import CPU_TORCH_INDEX, PYTHON, Pin
from oellm.errors import RunError
from oellm.files import sha256_file

_IMAGE_GLIBC = 36  # Its minor version.


def platform_options(glibc: int, architecture: str) -> list[str]:
    """Make pip's options for the wheels that run on glibc 2.`glibc`. pip does not imply the older ones."""
    platforms = [f"manylinux_2_{minor}" for minor in range(glibc, 4, -1)] + ["manylinux2014"]
    return [f"--platform={name}_{architecture}" for name in platforms]


def fetch_wheels(pins: list[Pin], architecture: str, store: Path) -> list[Path]:
    """Return one wheel for each pin. `store` keeps each in a folder named by its hash."""
    store.mkdir(parents=True, exist_ok=True)
    missing = [pin for pin in pins if _stored(pin, store) is None]
    if missing:
        console.note(f"Fetching {len(missing)} wheel(s) into {store}.")
    cpu_builds = [pin for pin in missing if pin.version.endswith("+cpu")]
    for pin in cpu_builds:
        try:  # pip's own settings come first: they may know a mirror or a folder of wheels.
            _download([pin], architecture, store)
        except RunError:
            _download([pin], architecture, store, f"--index-url={CPU_TORCH_INDEX}")
    missing = [pin for pin in missing if pin not in cpu_builds]
    while missing:  # One call of pip takes one version of a package, and an image has two of tokenizers.
        batch = list({pin.name: pin for pin in missing}.values())
        _download(batch, architecture, store)
        missing = [pin for pin in missing if pin not in batch]
    wheels = [_stored(pin, store) for pin in pins]
    return [wheel for wheel in wheels if wheel]


def _stored(pin: Pin, store: Path) -> Path | None:
    wheels = [wheel for digest in pin.hashes for wheel in (store / digest).glob("*.whl")]
    return wheels[0] if wheels else None


def _download(pins: list[Pin], architecture: str, store: Path, *options: str) -> None:
    with tempfile.TemporaryDirectory(dir=store, prefix=".download-") as scratch:
        requirements = Path(scratch, "requirements.txt")
        requirements.write_text("".join(f"{pin}\n" for pin in pins))
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--require-hashes"]
        command.append("--no-cache-dir")  # The store is the cache, and pip's would fill the home folder.
        command += ["--only-binary=:all:", f"--python-version={PYTHON}", "--implementation=cp", *options]
        command += [*platform_options(_IMAGE_GLIBC, architecture), f"--platform=linux_{architecture}"]
        result = subprocess.run([*command, "-r", str(requirements), "-d", scratch], capture_output=True, text=True)
        if result.returncode:
            raise _failure(redact("\n".join(result.stderr.strip().splitlines()[-8:])))
        for wheel in Path(scratch).glob("*.whl"):
            folder = store / sha256_file(wheel)
            folder.mkdir(exist_ok=True)
            wheel.replace(folder / wheel.name)


def _failure(problem: str) -> RunError:
    remedy = "Build on a node with a network, or point PIP_INDEX_URL or PIP_FIND_LINKS at a mirror."
    if "No module named pip" in problem:  # As in the environments that uv makes.
        remedy = f"Run `{sys.executable} -m ensurepip` first."
    return RunError(f"pip could not fetch the locked wheels:\n{problem}\n{remedy}")
