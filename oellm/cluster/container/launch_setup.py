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
from oellm.versions import DEV_VARIABLE, revision

PACKAGE_IN_IMAGE = f"/opt/oellm/venv/lib/python{PYTHON}/site-packages/oellm"


@dataclass(frozen=True)
class Setup:
    profile: Profile
    paths: ClusterPaths
    image: Image
    dev: bool = False

    @property
    def has_cuda(self) -> bool | None:
        """None where the image is not on this machine."""
        stack = STACKS.get(self.image.labels.get("stack", ""))
        return stack.has_cuda if stack else None

    def container(self, needed: Iterable[Path], scratch: Path | None, job: Job | None = None) -> Container:
        """With `dev`, a copy of this oellm goes into `scratch` and lies over the image's. None copies nothing."""
        variables = {**variables_for_jobs(), **self.paths.job_variables()}
        # A site's own certificate authorities matter wherever a job may download.
        known = [*variables.values(), *(os.environ.get(name) for name in ("HF_TOKEN_PATH", "SSL_CERT_FILE"))]
        around = [Path.cwd(), user_cache(), Path.home() / ".cache/huggingface", *(Path(path) for path in known if path)]
        # The job creates a cache that does not exist yet, so what will hold it is bound.
        around += [Path(cache).parent for cache in variables.values() if not Path(cache).exists()]
        binds = folders_to_bind(needed, filter(Path.exists, around))
        binds = [path for path in binds if not any(path.is_relative_to(root) for root in self.profile.binds)]
        if job and job["job.plugin"] and os.path.isfile(job["job.plugin"]):
            variables[trust.VARIABLE] = sha256_file(Path(job["job.plugin"]))  # Its plan has had the user's consent.
        options = []
        if self.dev:
            copy, variables[DEV_VARIABLE] = _copy_package(scratch) if scratch else (Path("/working/copy"), "dry-run")
            quoted = f"src={copy}".replace('"', '""')
            options = ["--mount", f'type=bind,"{quoted}",dst={PACKAGE_IN_IMAGE},ro']
        return Container(self.profile, str(self.image.path), list(map(str, binds)), variables, options)


def _copy_package(folder: Path) -> tuple[Path, str]:
    """The copy, and the name by which a run records it. Later edits do not reach a job."""
    wheel = build_wheel(folder / "dev")
    shutil.unpack_archive(wheel, wheel.parent, "zip")
    return wheel.parent / "oellm", f"{revision().commit}+{sha256_file(wheel)[:12]}"


def set_up(
    profile: Profile, paths: ClusterPaths, chosen: str | None, dev: bool, dry_run: bool, needs_image: bool = True
) -> Setup:
    """An image that the user has named must exist, needed or not."""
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
    return commit[:8] + commit[40:]
