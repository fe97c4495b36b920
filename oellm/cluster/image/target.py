"""What an image is built for: a cluster, a stack and an architecture."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from pathlib import Path

from oellm import __version__
from oellm.cluster.image.stacks import PYTHON, STACKS, Pin, Stack, read_lock, transformers_lock
from oellm.errors import UserError
from oellm.files import sha256_file


class CannotBuildError(UserError):
    """This machine cannot build the image. `doctor` shows the problem and its remedies apart."""

    def __init__(self, problem: str, remedies: list[str]) -> None:
        self.problem = f"{problem}."
        self.remedies = [f"{remedy}." for remedy in remedies]
        lines = [self.problem]
        if len(remedies) > 1:
            lines.append("Any of these helps:")
        super().__init__("\n  ".join([*lines, *self.remedies]))


@dataclass(frozen=True)
class Target:
    cluster: str
    stack: Stack
    architecture: str

    def __str__(self) -> str:
        return f"{self.cluster} {self.stack.name} {self.architecture}"

    @staticmethod
    def parse(text: str) -> Target:
        cluster, stack, architecture = text.split()
        return Target(cluster, STACKS[stack], architecture)

    def locks(self) -> dict[str, Path]:
        """The lock files, under the names that install.sh knows them by."""
        return {
            "requirements.txt": self.stack.lock(self.architecture),
            "transformers.txt": transformers_lock(self.architecture),
        }

    def pins(self) -> list[Pin]:
        """The packages of the image's Python environment. Transformers lies apart from it."""
        return read_lock(self.stack.lock(self.architecture))

    def labels(self) -> dict[str, str]:
        versions = {pin.name: pin.version for pin in self.pins()}
        return {
            "cluster": self.cluster,
            "architecture": self.architecture,
            "stack": self.stack.name,
            "version": __version__,
            "python": PYTHON,
            **{name: versions[name] for name in ("torch", "torchtitan", "tokenizers")},
            "lock_sha256": sha256_file(self.stack.lock(self.architecture)),
        }

    def require_this_machine(self) -> None:
        if self.architecture not in self.stack.architectures:
            others = " or ".join(name for name, stack in STACKS.items() if self.architecture in stack.architectures)
            remedy = "Build on Linux, for x86_64 or aarch64"
            if others:
                remedy = f"Use STACK={others} (for `oellm build`, --stack)"
            raise CannotBuildError(f"The stack {self.stack.name} does not exist for {self.architecture}", [remedy])
        if platform.machine() != self.architecture:
            raise CannotBuildError(
                f"{self.cluster} is {self.architecture}, and this machine is {platform.machine()}",
                [f"Build on that cluster or on another {self.architecture} machine, and copy the image"],
            )
