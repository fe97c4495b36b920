"""The site's Apptainer or Singularity: finding it, building with it, and starting an image."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from oellm.cluster.container.credentials import redact
from oellm.cluster.sites.profile import Profile
from oellm.errors import RunError, UserError
from oellm.processes import usable_cores

NO_PROGRAM = "Neither apptainer nor singularity is on the PATH"
HOW_TO_INSTALL = "Without root, `micromamba create -p DIR -c conda-forge apptainer` installs it in DIR/bin"
_PACKING = {"gzip": "-comp gzip -Xcompression-level 3", "zstd": "-comp zstd -Xcompression-level 3"}
_MOST_THREADS = 8  # Of mksquashfs, which would take every core of a login node.
_SHOWN_LINES = 15  # Of a failed build's output.
# A user's settings for running an image. They would reach into a build, or take its subordinate ids away.
_FOR_RUNNING = re.compile(r"(APPTAINER|SINGULARITY)(ENV_|_BIND|_MOUNT|_USERNS|_UNSQUASH|_NV)")
_ADVICE = {
    "capability set": "root has too few capabilities here: run `apptainer config fakeroot --add root` once",
    "no mapping entry": "ask for subordinate ids (`apptainer config fakeroot --add $USER`, as root)",
    "noexec or nodev": "bootstrapping needs subordinate ids: give a --base, made by `apptainer pull` elsewhere",
    "failed to change uid": "the base has files of several owners: make it with `apptainer pull`, as an ordinary user",
    "user namespace": "user namespaces are off here: build on another machine of this architecture, and copy the image",
    "No space left": "point OELLM_CACHE_DIR and APPTAINER_TMPDIR at a disk with room",
    "quota exceeded": "point OELLM_CACHE_DIR and APPTAINER_TMPDIR at a disk with room",
}


def find_program(profile: Profile) -> str | None:
    for name in (profile.container_command, "apptainer", "singularity"):
        if program := shutil.which(name):
            return program
    return None


def require_program(profile: Profile) -> str:
    if program := find_program(profile):
        return program
    raise UserError(f"{NO_PROGRAM}. {how_to_get_program(profile)}.")


def how_to_get_program(profile: Profile) -> str:
    if not profile.modules:
        return HOW_TO_INSTALL
    where = "" if profile.container_on_login else " on a compute node"
    return f"Run `module load {' '.join(profile.modules)}`{where} first"


def help_text(program: str, command: str) -> str:
    return subprocess.run([program, command, "--help"], capture_output=True, text=True).stdout


def build_environment(program: str) -> dict[str, str]:
    """The environment of a build is this process's, with the program's own helpers on the PATH."""
    kept = {name: value for name, value in os.environ.items() if not _FOR_RUNNING.match(name)}
    search = [str(Path(program).parent), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]
    return {**kept, "PATH": os.pathsep.join(search)}


def working_options(program: str, image: Path, environment: Mapping[str, str] | None = None) -> list[str]:
    """Find the options with which this machine can start `image`."""
    complaints = []
    for options in _ways_to_start(program):
        command = [program, "exec", *options, str(image), "true"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode == 0:
            return options
        complaints.append(redact(result.stderr.strip()))
    raise RunError(f"{program} cannot start {image}: {complaints[0]}")


def _ways_to_start(program: str) -> Iterator[list[str]]:
    yield []
    yield ["--userns"]
    known = help_text(program, "exec")
    # Apptainer's and SingularityCE's names for unpacking the image in place of mounting it.
    yield from (["--userns", flag] for flag in ("--unsquash", "--tmp-sandbox") if flag in known.split())


class Builder:
    """Runs `apptainer build`, and keeps its output in a log without the user's secrets."""

    def __init__(
        self,
        program: str,
        log: Path,
        source_date: int,
        options: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._program = program
        self._log = log
        self._options = options
        self._variables = {**(variables or {}), "SOURCE_DATE_EPOCH": str(source_date)}
        self._chooses_packing = "--mksquashfs-args" in help_text(program, "build")  # From Apptainer 1.4.

    def build(self, definition: str, folder: Path, compression: str) -> Path:
        """Build `folder/image.sif`. Paths in `definition` are relative to `folder`, so any name is safe."""
        options = list(self._options)
        if self._chooses_packing:
            # A user without subordinate ids cannot unpack a file that has another owner.
            packing = f"{_PACKING[compression]} -all-root -processors {min(usable_cores(), _MOST_THREADS)}"
            options += ["--mksquashfs-args", packing]
        (folder / "image.def").write_text(definition)
        self._run([self._program, "build", "--force", *options, "image.sif", "image.def"], folder)
        return folder / "image.sif"

    def _run(self, command: list[str], folder: Path) -> None:
        last_lines: deque[str] = deque(maxlen=_SHOWN_LINES)
        with self._log.open("a", buffering=1, encoding="utf-8") as log:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**build_environment(self._program), **self._variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
            with process:
                assert process.stdout
                for line in map(redact, process.stdout):
                    log.write(line)
                    last_lines.append(line)
        if process.returncode:
            output = "".join(last_lines).strip()
            raise RunError(f"Apptainer failed:\n{output}\nThe whole log is {self._log}.{_advice(output)}")


def _advice(output: str) -> str:
    for sign, remedy in _ADVICE.items():
        if sign in output:
            return f" Likely remedy: {remedy}."
    return ""
