"""The image, the binds and the variables of a job, checked as far as this machine can see."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from oellm import console
from oellm.cluster.container.binds import folders_to_bind
from oellm.cluster.image.package import build_wheel
from oellm.cluster.image.sif import Image, image_path, open_image
from oellm.cluster.image.stacks import PYTHON, STACKS
from oellm.cluster.sites.profile import Profile
from oellm.cluster.submitting.script import Container
from oellm.config.cluster_paths import ClusterPaths
from oellm.config.job import Job
from oellm.errors import UserError
from oellm.files import sha256_file, user_cache
from oellm.hub.cache import variables_for_jobs
from oellm.plugin_loading import trust
from oellm.plugin_loading.plugin_file import Plugin
from oellm.versions import DEV_VARIABLE, revision

PACKAGE_IN_IMAGE = f"/opt/oellm/venv/lib/python{PYTHON}/site-packages/oellm"


@dataclass(frozen=True)
class Setup:
    """Where and in what a job runs: the cluster, the user's paths there, and the image."""

    profile: Profile
    paths: ClusterPaths
    image: Image
    dev: bool = False
    named_cluster: str | None = None  # What --cluster said: a profile's name or its file.

    @property
    def has_cuda(self) -> bool | None:
        """Whether the image has torch for GPUs. It is None where the image is not on this machine."""
        stack = STACKS.get(self.image.labels.get("stack", ""))
        return stack.has_cuda if stack else None

    def container(self, needed: Iterable[Path], scratch: Path | None, job: Job | None = None) -> Container:
        """Describe how to start the image so that it sees the `needed` paths.

        With `dev`, a copy of this oellm goes into `scratch` and lies over the image's. A dry run has no `scratch`.
        """
        variables = {**variables_for_jobs(), **self.paths.job_variables()}
        binds = folders_to_bind(needed, _surroundings(list(variables.values())))
        binds = [path for path in binds if not any(path.is_relative_to(root) for root in self.profile.binds)]
        if job and job["job.plugin"] and os.path.isfile(job["job.plugin"]):
            variables[trust.VARIABLE] = Plugin.read(Path(job["job.plugin"])).digest  # Planning asked for consent.
        options = []
        if self.dev:
            copy, variables[DEV_VARIABLE] = _copy_package(scratch)
            quoted = f"src={copy}".replace('"', '""')
            options = ["--mount", f'type=bind,"{quoted}",dst={PACKAGE_IN_IMAGE},ro']
        return Container(self.profile, str(self.image.path), list(map(str, binds)), variables, options)


def _surroundings(caches: list[str]) -> list[Path]:
    """List what every container sees: the current folder, the caches, the hub's token and a site's certificates."""
    named = [*caches, os.environ.get("HF_TOKEN_PATH"), os.environ.get("SSL_CERT_FILE")]
    paths = [Path.cwd(), user_cache(), Path.home() / ".cache/huggingface", *(Path(name) for name in named if name)]
    # The job creates a cache that does not exist yet, so what will hold it is bound.
    paths += [Path(cache).parent for cache in caches if not Path(cache).exists()]
    return [path for path in paths if path.exists()]


def _copy_package(folder: Path | None) -> tuple[Path, str]:
    """Copy this oellm, so that later edits do not reach a job. Return the copy, and the name that a run records."""
    if folder is None:
        return Path("/working/copy"), "dry-run"
    wheel = build_wheel(folder / "dev")
    shutil.unpack_archive(wheel, wheel.parent, "zip")
    return wheel.parent / "oellm", f"{revision().commit}+{sha256_file(wheel)[:12]}"


def set_up(
    profile: Profile, paths: ClusterPaths, chosen: str | None, dev: bool, dry_run: bool, needs_image: bool = True
) -> Setup:
    """Find the image and check it against the cluster. One that the user has named must exist, needed or not."""
    path = image_path(profile, chosen)
    if not (needs_image or chosen or os.environ.get("CONTAINER") or path.exists()):
        return Setup(profile, paths, Image(path, {}), dev)
    if dry_run and not path.exists():
        console.warn(f"There is no image {path} on this machine.")
        return Setup(profile, paths, Image(path, {}), dev)
    image = open_image(profile, chosen)
    labels = image.labels
    if labels["architecture"] != profile.architecture:
        raise UserError(f"{path} is for {labels['architecture']}, and {profile.name} is {profile.architecture}.")
    if labels["stack"] == "cuda13" and profile.stack == "cuda12":
        problem = f"{path} needs driver 580, and the profile {profile.name} expects an older one (cuda12)."
        if not profile.driver_is_known:
            problem = f"{path} needs driver 580, which {profile.name} may lack. `oellm submit doctor` tells."
        elif not chosen:
            raise UserError(f"{problem} Build with --stack cuda12. If the driver is newer, name the image in --image.")
        console.warn(problem)
    commit = revision().commit
    if not dev and "unknown" not in (commit, labels["commit"]) and commit != labels["commit"]:
        console.warn(
            f"The image is of commit {_short(labels['commit'])}, and this oellm of {_short(commit)}. "
            "The job runs the image's code: build again, or pass --dev."
        )
    return Setup(profile, paths, image, dev)


def _short(commit: str) -> str:
    """Shorten a commit's hash, and keep the mark of uncommitted changes that may follow it."""
    return commit[:8] + commit[40:]
