"""Resolve each stack for each architecture, and write `containers/locks/`. `make lock` runs this.

A lock holds names, versions and wheel hashes but no addresses, so any index or mirror can serve it.
Versions that a lock has already are kept, unless `--upgrade` is given.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import tomli

from oellm.cluster.stacks import CPU_TORCH_INDEX, PYTHON, STACKS, Stack, read_lock
from oellm.files import sha256_file

ROOT = Path(__file__).parents[1]


def resolve(stack: Stack, architecture: str, preferred: dict[str, str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        extra, kept, result = (Path(folder, name) for name in ("extra.in", "kept.txt", "pylock.toml"))
        extra.write_text("\n".join(stack.requirements))
        kept.write_text("".join(f"{name}=={version}\n" for name, version in preferred.items()))
        command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", str(extra), "--quiet"]
        command += ["--extra=train", f"--python-version={PYTHON}", "--only-binary=:all:"]
        command += [f"--python-platform={architecture}-manylinux_2_36"]
        if stack.name == "cpu":
            links = os.environ.get("PIP_FIND_LINKS", f"{CPU_TORCH_INDEX}/torch/")
            command += [f"--find-links={link}" for link in links.split()]
        # An existing output file states preferences, which give way where pyproject.toml has moved on.
        subprocess.run([*command, f"--output-file={kept}"], cwd=ROOT, check=True)
        subprocess.run([*command, f"--constraints={kept}", f"--output-file={result}"], cwd=ROOT, check=True)
        return tomli.loads(result.read_text())["packages"]


def wheel_hash(wheel: dict[str, Any]) -> str:
    """uv leaves the hash of a wheel in a local folder out."""
    if "sha256" in wheel.get("hashes", {}):
        return wheel["hashes"]["sha256"]
    return sha256_file(Path(wheel.get("path") or unquote(urlparse(wheel["url"]).path)))


def main() -> None:
    shared: dict[str, str] = {}  # Every stack gets the same version of what they have in common.
    for stack in STACKS.values():
        for architecture in stack.architectures:
            path = stack.lock(architecture)
            old = read_lock(path) if path.exists() and "--upgrade" not in sys.argv else []
            packages = resolve(stack, architecture, {**shared, **{pin.name: pin.version for pin in old}})
            lines = [f"# {stack.name} on {architecture}, Python {PYTHON}. `make lock` writes this file."]
            for package in packages:
                hashes = sorted(f"--hash=sha256:{wheel_hash(wheel)}" for wheel in package["wheels"])
                lines.append(" ".join([f"{package['name']}=={package['version']}", *hashes]))
                shared.setdefault(package["name"], package["version"])
            path.write_text("\n".join(lines) + "\n")
            print(f"{path.relative_to(ROOT)}: {len(packages)} packages")


if __name__ == "__main__":
    main()
