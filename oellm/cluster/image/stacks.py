"""The sets of Python packages that an image can hold, and their locks."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from oellm.places import ASSETS

PYTHON = "3.11"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


@dataclass(frozen=True)
class Stack:
    name: str
    architectures: tuple[str, ...]
    requirements: tuple[str, ...]  # Beyond those of `oellm[train]`.

    @property
    def has_cuda(self) -> bool:
        return self.name != "cpu"

    def lock(self, architecture: str) -> Path:
        return ASSETS / "containers/locks" / f"{self.name}-{architecture}.txt"


STACKS = {
    stack.name: stack
    for stack in (
        Stack("cpu", ("x86_64",), ("torch==2.13.0+cpu", "tokenizers>=1.0")),
        Stack("cuda13", ("x86_64", "aarch64"), ("torch===2.13.0", "tokenizers>=1.0", "torchao", "fla-core==0.6.2")),
        Stack("cuda12", ("x86_64",), ("torch===2.10.0", "tokenizers>=1.0", "torchao==0.16.0", "fla-core==0.6.2")),
    )
}


def transformers_lock(architecture: str) -> Path:
    """Every stack has these packages in a folder of their own: see `oellm.hub.transformers_process`."""
    return ASSETS / "containers/locks" / f"transformers-{architecture}.txt"


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    hashes: tuple[str, ...]  # One for each wheel that fits the image.

    def __str__(self) -> str:
        return " ".join([f"{self.name}=={self.version}", *(f"--hash=sha256:{h}" for h in self.hashes)])


def read_lock(path: Path) -> list[Pin]:
    pins = []
    for line in path.read_text().splitlines():
        if line and not line.startswith("#"):
            requirement, *hashes = line.split(" --hash=sha256:")
            name, version = requirement.split("==")
            pins.append(Pin(name, version, tuple(hashes)))
    return pins
