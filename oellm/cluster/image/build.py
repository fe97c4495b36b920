"""Build an image in three steps, of which two are cached: Debian, the locked stack, and oellm itself."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from oellm import console
from oellm.cluster.container.credentials import has_login
from oellm.cluster.image import definition
from oellm.cluster.image.ability import Way, require_way
from oellm.cluster.image.added import add_packages, stage_added
from oellm.cluster.image.apptainer import Builder
from oellm.cluster.image.image_pip import ImagePip
from oellm.cluster.image.scratch import choose_scratch
from oellm.cluster.image.stacks import STACKS
from oellm.cluster.image.stage import stage_locks, stage_oellm, stage_wheels
from oellm.cluster.image.target import Target
from oellm.cluster.sites.profile import Profile
from oellm.config.toml_file import read_text
from oellm.errors import RunError, UserError
from oellm.files import aside, drafted, sha256_file, sha256_json, user_cache
from oellm.locks import locked
from oellm.places import ASSETS
from oellm.versions import revision

DEFAULT_LINK = "titan.sif"
IMAGES = "images"
_SCRIPTS = [ASSETS / name for name in definition.SCRIPTS]


def build_image(
    profile: Profile,
    folder: Path,
    stack_name: str | None = None,
    base: Path | None = None,
    requirements: Path | None = None,
) -> Path:
    """Build the image, and return the cluster's link in `folder`. It leads to a file that no later build touches."""
    target = Target(profile.name, STACKS[stack_name or profile.stack], profile.architecture)
    target.require_this_machine()
    if base and not base.exists():
        raise UserError(f"The base {base} does not exist. Give a SIF or a root file system of Debian 12.")
    if requirements:
        read_text(requirements)  # It is refused now, and not after the minutes that the stack takes.
    way = require_way(profile)
    cache = user_cache() / "images"
    cache.mkdir(parents=True, exist_ok=True)
    (folder / IMAGES).mkdir(parents=True, exist_ok=True)
    with locked(cache / "lock"):
        for leftover in cache.glob(".build-*"):  # Of a build that was killed.
            shutil.rmtree(leftover, ignore_errors=True)
        image = _Build(profile, target, way, cache).image(folder / IMAGES, base, requirements)
    link = folder / definition.image_name(profile.name)
    _point(link, image)
    _point(folder / DEFAULT_LINK, link)
    return link


def _point(link: Path, target: Path) -> None:
    if link.is_file() and not link.is_symlink():  # An image that the user copied here.
        kept = link.parent / IMAGES / f"{link.stem}-copied-{sha256_file(link)[:12]}.sif"
        link.replace(kept)
        console.note(f"The file that was {link} is now {kept}.")
    draft = aside(link)
    draft.symlink_to(os.path.relpath(target, link.parent))
    draft.replace(link)


class _Build:
    def __init__(self, profile: Profile, target: Target, way: Way, cache: Path) -> None:
        self._profile = profile
        self._target = target
        self._way = way
        self._cache = cache
        log = cache / "build.log"
        log.unlink(missing_ok=True)
        self._scratch = choose_scratch(target.stack, cache)
        if self._scratch.warning:
            console.warn(self._scratch.warning)
        self._scratch.folder.mkdir(parents=True, exist_ok=True)
        self._builder = Builder(way.program, log, revision().time, way.options, self._scratch.variables())

    def image(self, folder: Path, base: Path | None, requirements: Path | None) -> Path:
        """Build the last step on the cached stack. The image is named by the hash of all its inputs."""
        if base is None:
            base = self._base()
        layer = self._layer(base.absolute())
        text = self._definition()
        with self._context(layer) as context:
            stage = context / definition.STAGE
            added = []
            if requirements:
                pip = ImagePip(self._way.program, layer, self._scratch, requirements)
                added = add_packages(requirements, self._target, pip, self._cache)
            stage_oellm(stage, self._target, stage_added(stage, added))
            staged = {str(path.relative_to(stage)): sha256_file(path) for path in stage.rglob("*") if path.is_file()}
            inputs = sha256_json([_identity(layer), staged, text, self._profile.compression])
            image = folder / definition.image_name(self._profile.name).replace(".sif", f"-{inputs[:12]}.sif")
            if image.exists():
                console.note("The image is up to date.")
                return image
            console.note("Adding oellm, testing and packing.")
            _publish(self._builder.build(definition.on_layer(text), context, self._profile.compression), image)
        return image

    def _definition(self) -> str:
        """Take the committed definition if its labels are those of this build, so that an edit to it takes effect."""
        rendered = definition.render_definition(self._profile, self._target.stack)
        labels = rendered[rendered.index("%labels") : rendered.index("%help")]
        committed = ASSETS / "containers" / f"{self._profile.name}.def"
        if committed.exists() and labels in committed.read_text():
            return committed.read_text()
        return rendered

    def _base(self) -> Path:
        def make(context: Path) -> Path:
            console.note(f"Fetching {definition.DEBIAN_IMAGE}.")
            try:
                return self._builder.build(definition.REGISTRY_HEADER, context, "zstd")
            except RunError as error:
                header = _bootstrap_header(error)
            console.note("No registry gave it. Bootstrapping Debian instead.")
            return self._builder.build(header, context, "zstd")

        return self._cached("base", [definition.DEBIAN_IMAGE, self._profile.architecture], None, make)

    def _layer(self, base: Path) -> Path:
        def make(context: Path) -> Path:
            stage_wheels(context / definition.STAGE, self._target, self._cache / "wheels", Path.symlink_to)
            console.note(f"Installing the {self._target.stack.name} stack. This takes minutes, and is cached.")
            return self._builder.build(definition.LAYER, context, "zstd")

        key = [_identity(base), *map(sha256_file, (*self._target.locks().values(), *_SCRIPTS))]
        return self._cached(self._target.stack.name, key, base, make)

    def _cached(self, kind: str, key: object, below: Path | None, make: Callable[[Path], Path]) -> Path:
        """Return a step's image, made on `below` unless it is cached. Older ones go: only a build reads them."""
        prefix = f"{kind}-{self._profile.architecture}"
        path = self._cache / f"{prefix}-{sha256_json(key)[:12]}.sif"
        if not path.exists():
            with self._context(below) as context:
                _publish(make(context), path)
            for older in set(self._cache.glob(f"{prefix}-*.sif")) - {path}:
                older.unlink()
        return path

    @contextlib.contextmanager
    def _context(self, below: Path | None) -> Iterator[Path]:
        """Make the folder in which Apptainer runs, with the scripts, the locks and a link to the image below."""
        with tempfile.TemporaryDirectory(dir=self._cache, prefix=".build-") as name:
            stage = Path(name, definition.STAGE)
            stage.mkdir()
            for script in _SCRIPTS:
                shutil.copyfile(script, stage / script.name)
            stage_locks(stage, self._target)
            if below:
                Path(name, definition.BELOW).symlink_to(below)
            yield Path(name)


def _identity(path: Path) -> list[object]:
    """The identity changes when an image does, or the packages of a root file system."""
    packages = path / "var/lib/dpkg/status"
    status = (packages if packages.is_file() else path).stat()
    return [str(path), status.st_size, status.st_mtime_ns]


def _bootstrap_header(registry_error: RunError) -> str:
    script = shutil.which("debootstrap", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    mirror = _debian_mirror(Path(script)) if script else None
    if not mirror:
        raise RunError(
            f"{registry_error}\nNo registry gave {definition.DEBIAN_IMAGE}, and debootstrap is not here to make one. "
            f"Run `apptainer pull base.sif docker://{definition.DEBIAN_IMAGE}` elsewhere, "
            "and build with --base base.sif (for make, BASE=base.sif)."
        )
    if has_login(mirror):
        raise UserError(
            "OELLM_DEBIAN_MIRROR has a login, which would stay in the image. Name an open mirror, or a --base."
        )
    return f"Bootstrap: debootstrap\nOSVersion: {definition.DEBIAN_SUITE}\nMirrorURL: {mirror}\n"


def _debian_mirror(debootstrap: Path) -> str | None:
    default = re.search(r'^DEF_MIRROR="(.+)"', debootstrap.read_text(), re.M)
    if chosen := os.environ.get("OELLM_DEBIAN_MIRROR"):
        return chosen
    return default[1] if default else None


def _publish(built: Path, path: Path) -> None:
    with drafted(path) as draft:
        shutil.move(built, draft)
