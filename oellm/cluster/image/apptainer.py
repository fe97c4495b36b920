"""The site's Apptainer or Singularity: finding it, building through spython, and starting an image."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from oellm.cluster.credentials import redact
from oellm.cluster.profile import Profile
from oellm.errors import RunError, UserError

HOW_TO_INSTALL = "Without root, `micromamba create -p DIR -c conda-forge apptainer` installs it in DIR/bin"
_PACKING = {"gzip": "-comp gzip -Xcompression-level 3", "zstd": "-comp zstd -Xcompression-level 3"}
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
    return next(filter(None, map(shutil.which, (profile.container_command, "apptainer", "singularity"))), None)


def require_program(profile: Profile) -> str:
    if program := find_program(profile):
        return program
    remedy = HOW_TO_INSTALL
    if profile.modules:
        where = "" if profile.container_on_login else " on a compute node"
        remedy = f"Run `module load {' '.join(profile.modules)}`{where} first"
    raise UserError(f"Neither apptainer nor singularity is on the PATH. {remedy}.")


def working_options(program: str, image: Path) -> list[str]:
    """The first way of starting `image` that this machine allows."""
    complaints = []
    for options in ([], ["--userns"], ["--userns", "--unsquash"]):
        result = subprocess.run([program, "exec", *options, str(image), "true"], capture_output=True, text=True)
        if result.returncode == 0:
            return options
        complaints.append(redact(result.stderr.strip()))
    raise RunError(f"{program} cannot start {image}: {complaints[0]}")


class Builder:
    def __init__(self, program: str, log: Path, source_date: int) -> None:
        self._program, self._log, self._source_date = program, log, source_date
        help_text = subprocess.run([program, "build", "--help"], capture_output=True, text=True).stdout
        self._chooses_packing = "--mksquashfs-args" in help_text  # From Apptainer 1.4.

    def build(self, definition: str, folder: Path, compression: str) -> Path:
        """Build `folder/image.sif`. Paths in `definition` are relative to `folder`, so any name is safe."""
        from spython.main import Client
        from spython.utils import stream_command

        options = ["--fakeroot"] if _needs_fakeroot() else []
        if self._chooses_packing:
            # A user without subordinate ids cannot unpack a file that has another owner.
            options += ["--mksquashfs-args", f"{_PACKING[compression]} -all-root"]
        (folder / "image.def").write_text(definition)
        last_lines: deque[str] = deque(maxlen=15)
        with self._surroundings(folder), self._log.open("a", buffering=1) as log:
            # `Client.build` would leave the standard error in a pipe that nothing empties.
            command = [*Client._init_command("build"), "--force", *options, "image.sif", "image.def"]
            try:
                for line in map(redact, stream_command(command, output_type="both")):
                    log.write(line)
                    last_lines.append(line)
            except subprocess.CalledProcessError:
                output = "".join(last_lines).strip()
                advice = next((f" Likely remedy: {a}." for sign, a in _ADVICE.items() if sign in output), "")
                raise RunError(f"Apptainer failed:\n{output}\nThe whole log is {self._log}.{advice}") from None
        return folder / "image.sif"

    @contextlib.contextmanager
    def _surroundings(self, folder: Path) -> Iterator[None]:
        """spython takes no folder and no environment, and calls the program `singularity`."""
        before, environment = Path.cwd(), dict(os.environ)
        with tempfile.TemporaryDirectory() as programs:
            alias = Path(programs, "singularity")
            alias.symlink_to(self._program)
            search = [str(Path(self._program).parent), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]
            os.environ["PATH"] = os.pathsep.join([programs, *search])
            os.environ["SOURCE_DATE_EPOCH"] = str(self._source_date)
            for name in filter(_FOR_RUNNING.match, environment):
                del os.environ[name]
            os.chdir(folder)
            try:
                yield
            finally:
                os.chdir(before)
                os.environ.clear()
                os.environ.update(environment)


def _needs_fakeroot() -> bool:
    """Root needs it only where its capabilities are cut, and has then been given subordinate ids."""
    if os.geteuid() != 0:
        return True
    ids = Path("/etc/subuid")
    owners = [line.split(":")[0] for line in ids.read_text().splitlines()] if ids.exists() else []
    return "0" in owners or getpass.getuser() in owners
