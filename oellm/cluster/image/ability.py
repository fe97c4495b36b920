"""Whether and how this machine can build an image. That depends on so much of a site's set-up that it is tried."""

from __future__ import annotations

import os
import pwd
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from oellm.cluster.container.credentials import redact
from oellm.cluster.image.apptainer import HOW_TO_INSTALL, NO_PROGRAM, build_environment, how_to_get_program
from oellm.cluster.image.scratch import choose_scratch
from oellm.cluster.image.stacks import STACKS
from oellm.cluster.image.target import CannotBuildError, Target
from oellm.cluster.sites.profile import Profile
from oellm.files import user_cache

SUBORDINATE_IDS = Path("/etc/subuid")
_EMPTY_IMAGE = "Bootstrap: scratch\n"
_TRIAL_SECONDS = 60
_FIRST_WITH_PROOT = (3, 11)  # Of SingularityCE.
_ELSEWHERE = "Build on another machine of this architecture, and copy the image"


@dataclass(frozen=True)
class Way:
    """A way of building is a program with the options that it needs on this machine."""

    program: str
    options: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join([self.program, "build", *self.options])


@dataclass(frozen=True)
class Ability:
    can_build: bool
    summary: str
    remedies: list[str]


def build_ability(profile: Profile) -> Ability:
    """Tell `doctor` whether this machine can build the cluster's image. It needs no network."""
    target = Target(profile.name, STACKS[profile.stack], profile.architecture)
    try:
        target.require_this_machine()
        way = require_way(profile)
    except CannotBuildError as error:
        return Ability(False, error.problem, error.remedies)

    scratch = choose_scratch(target.stack, user_cache())
    remedies = [scratch.warning] if scratch.warning else []
    return Ability(True, f"`{way}` works here, in {scratch.folder}.", remedies)


def require_way(profile: Profile) -> Way:
    programs = _programs(profile)
    if not programs:
        raise CannotBuildError(NO_PROGRAM, [how_to_get_program(profile)])
    complaints = []
    for options in _modes():
        for program in programs:
            way = Way(program, options)
            complaint = _try(way)
            if complaint is None:
                return way
            complaints.append(f"`{way}` says: {complaint}")
    raise CannotBuildError(f"No program here can build an image. {complaints[0]}", _remedies(programs))


def _programs(profile: Profile) -> list[str]:
    """List all programs on the PATH, the site's first: a user's own Apptainer may build where that cannot."""
    found: dict[str, str] = {}
    for name in (profile.container_command, "apptainer", "singularity"):
        for folder in os.get_exec_path():
            if program := shutil.which(name, path=folder):
                found.setdefault(os.path.realpath(program), os.path.abspath(program))
    return list(found.values())


def _modes() -> list[tuple[str, ...]]:
    """List the options to try, best first. With none and without root, SingularityCE uses proot, which is slow."""
    is_root = os.geteuid() == 0
    if not _has_subordinate_ids():
        return [()] if is_root else [("--fakeroot",), ()]
    if is_root:  # Root has subordinate ids only where its capabilities are cut.
        return [("--fakeroot",), ()]
    # A user's own Apptainer cannot use them where the site lacks newuidmap.
    return [("--fakeroot",), ("--fakeroot", "--ignore-subuid"), ()]


def _has_subordinate_ids() -> bool:
    try:
        owners = {line.split(":")[0] for line in SUBORDINATE_IDS.read_text().splitlines()}
        return str(os.geteuid()) in owners or pwd.getpwuid(os.geteuid()).pw_name in owners
    except (OSError, KeyError):
        return False


def _try(way: Way) -> str | None:
    """Build an empty image, and return the program's complaint if that fails."""
    with tempfile.TemporaryDirectory(prefix="oellm-") as folder:
        Path(folder, "empty.def").write_text(_EMPTY_IMAGE)
        # The user's own temporary folder may not exist yet, and Apptainer would not make it.
        scratch = choose_scratch(STACKS["cpu"], Path(folder))
        try:
            scratch.folder.mkdir(parents=True, exist_ok=True)
            result = subprocess.run(
                [way.program, "build", *way.options, "empty.sif", "empty.def"],
                cwd=folder,
                env={**build_environment(way.program), **scratch.variables()},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TRIAL_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
    if result.returncode == 0:
        return None
    lines = re.sub(r"\x1b\[\d*m", "", result.stderr).strip().splitlines() or [f"exit code {result.returncode}"]
    return redact(" ".join(lines[-1].split())).rstrip(".")


def _remedies(programs: list[str]) -> list[str]:
    versions = {program: _singularity_version(program) for program in programs}
    has_apptainer = None in versions.values()
    remedies = []
    if not has_apptainer and _has_user_namespaces():
        remedies.append(f"Put an Apptainer of your own on the PATH. {HOW_TO_INSTALL}")
    if any(version and version >= _FIRST_WITH_PROOT for version in versions.values()) and not shutil.which("proot"):
        remedies.append("Put `proot` on the PATH, with which SingularityCE builds without privileges")
    if not _has_user_namespaces():
        remedies.append("User namespaces are off here. Try a compute node, or ask the site to allow them")
    elif not _has_subordinate_ids():
        remedies.append(f"Ask the site for subordinate ids: `{Path(programs[0]).name} config fakeroot --add $USER`")
    return [*remedies, _ELSEWHERE]


def _singularity_version(program: str) -> tuple[int, int] | None:
    """The version is None for Apptainer, which also answers to the name `singularity`."""
    try:
        said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    found = re.match(r"singularity\D*(\d+)\.(\d+)", said, re.IGNORECASE)
    return (int(found[1]), int(found[2])) if found else None


def _has_user_namespaces() -> bool:
    unshare = shutil.which("unshare", path=os.defpath)
    if not unshare:  # Nothing shows that they are off.
        return True
    return subprocess.run([unshare, "--map-root-user", "/bin/true"], capture_output=True).returncode == 0
