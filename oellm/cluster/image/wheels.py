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

_NEWEST_GLIBC = 36  # The image's.


def fetch_wheels(pins: list[Pin], architecture: str, store: Path) -> list[Path]:
    """One wheel for each pin. `store` keeps each in a folder named by its hash."""
    store.mkdir(parents=True, exist_ok=True)
    missing = [pin for pin in pins if _stored(pin, store) is None]
    if missing:
        console.note(f"Fetching {len(missing)} wheel(s) into {store}.")
    for pin in [pin for pin in missing if pin.version.endswith("+cpu")]:
        missing.remove(pin)
        # pip's own settings come first: they may know a mirror or a folder of wheels.
        if _download([pin], architecture, store) and (
            problem := _download([pin], architecture, store, f"--index-url={CPU_TORCH_INDEX}")
        ):
            raise _failure(problem)
    while missing:  # One call of pip takes one version of a package, and an image has two of tokenizers.
        batch = list({pin.name: pin for pin in missing}.values())
        if problem := _download(batch, architecture, store):
            raise _failure(problem)
        missing = [pin for pin in missing if pin not in batch]
    return [wheel for pin in pins if (wheel := _stored(pin, store))]


def _stored(pin: Pin, store: Path) -> Path | None:
    return next((wheel for digest in pin.hashes for wheel in (store / digest).glob("*.whl")), None)


def _download(pins: list[Pin], architecture: str, store: Path, *options: str) -> str | None:
    """pip's complaint, if it has one."""
    platforms = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 4, -1)] + ["manylinux2014", "linux"]
    with tempfile.TemporaryDirectory(dir=store, prefix=".download-") as scratch:
        requirements = Path(scratch, "requirements.txt")
        requirements.write_text("".join(f"{pin}\n" for pin in pins))
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--require-hashes"]
        command.append("--no-cache-dir")  # The store is the cache, and pip's would fill the home folder.
        command += ["--only-binary=:all:", f"--python-version={PYTHON}", "--implementation=cp", *options]
        command += [f"--platform={name}_{architecture}" for name in platforms]
        result = subprocess.run([*command, "-r", str(requirements), "-d", scratch], capture_output=True, text=True)
        if result.returncode:
            return redact("\n".join(result.stderr.strip().splitlines()[-8:]))
        for wheel in Path(scratch).glob("*.whl"):
            folder = store / sha256_file(wheel)
            folder.mkdir(exist_ok=True)
            wheel.replace(folder / wheel.name)
    return None


def _failure(problem: str) -> RunError:
    remedy = "Build on a node with a network, or point PIP_INDEX_URL or PIP_FIND_LINKS at a mirror."
    if "No module named pip" in problem:  # As in the environments that uv makes.
        remedy = f"Run `{sys.executable} -m ensurepip` first."
    return RunError(f"pip could not fetch the locked wheels:\n{problem}\n{remedy}")
