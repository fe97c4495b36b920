"""A job's plug-in. Its bytes are read once, so the ranks run what was checked and what the run folder keeps."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from oellm.config.job import Job
from oellm.errors import UserError
from oellm.files import sha256_json, write_bytes
from oellm.models.shape import ModelError
from oellm.plugin_loading.helpers import HelperPackage, find_helpers
from oellm.plugin_loading.trust import require_trust


@dataclass(frozen=True)
class Plugin:
    path: Path
    source: bytes
    helpers: Mapping[str, bytes] = field(default_factory=dict, hash=False)  # By the names of their modules.

    @classmethod
    def read(cls, path: Path) -> Plugin:
        """Read the file and the files beside it that it imports, without running any."""
        source = path.read_bytes()
        return cls(path, source, find_helpers(path, source))

    @property
    def files(self) -> dict[Path, bytes]:
        """The plug-in's own file, and then its helpers."""
        beside = {self.path.with_name(f"{name}.py"): text for name, text in self.helpers.items()}
        return {self.path: self.source, **beside}

    @property
    def digest(self) -> str:
        """The SHA-256 of the file, or with helpers one of all files."""
        if not self.helpers:
            return _sha256(self.source)
        return sha256_json([_sha256(self.source), {name: _sha256(text) for name, text in self.helpers.items()}])

    def is_version(self, digest: str | None) -> bool:
        """Whether a run recorded this plug-in. Earlier releases recorded its own file alone."""
        return digest in (self.digest, _sha256(self.source))

    def require_trust(self) -> None:
        require_trust(self.path, self.digest, helpers=[f"{name}.py" for name in self.helpers])

    def copy_into(self, folder: Path) -> Path:
        """Write all files into the folder, and return the copy of the plug-in's own."""
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in self.files.items():
            write_bytes(folder / path.name, text)
        return folder / self.path.name

    def get(self, name: str) -> Any:
        """What the file defines under this name, or None."""
        return getattr(_run(self), name, None)

    @property
    def changes_model(self) -> bool:
        return bool(self.get("build_model") or self.get("LAYERS"))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn a failure into a message that names the plug-in, and its line where Python raised the error."""
        try:
            yield
        except (UserError, ModelError) as error:
            raise UserError(f"{self.path}: {error}") from None
        except Exception as error:
            raise UserError(f"{self.place_of(error)}: {type(error).__name__}: {error}") from None

    def place_of(self, error: BaseException) -> str:
        """The innermost line of the plug-in's files that an error came through, or else the plug-in's path."""
        place = str(self.path)
        for frame in traceback.extract_tb(error.__traceback__):
            if Path(frame.filename) in self.files:
                place = f"{frame.filename}, line {frame.lineno}"
        return place


def _sha256(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


@functools.cache
def _run(plugin: Plugin) -> ModuleType:
    """Run the plug-in's bytes as a module, once in a process."""
    module = ModuleType(f"oellm_plugin_{plugin.digest[:12]}")
    sys.modules[module.__name__] = module
    # With the path in its name, a copy of the plug-in runs its own helpers, which messages can then name.
    package_name = f"oellm_helpers_{sha256_json([plugin.digest, str(plugin.path)])[:12]}"
    package = HelperPackage(package_name, plugin.path.parent, plugin.helpers)
    package.install()
    with plugin.blamed():
        package.run(module, plugin.path, plugin.source)
    return module


def read_plugin(job: Job) -> Plugin | None:
    """Read the file that the job names, without running it."""
    if not job["job.plugin"]:
        if job.section("plugin"):
            raise job.error(f"plugin.{min(job.section('plugin'))}", "needs a file that declares it. Set job.plugin.")
        if job["optimizer.name"] == "plugin":
            raise job.error("optimizer.name", '= "plugin" needs job.plugin.')
        return None
    path = Path(job["job.plugin"])
    try:
        plugin = Plugin.read(path)
    except OSError as error:
        problem = f"cannot be read: {error.filename}: {error.strerror}."
        raise job.error("job.plugin", problem, unreadable=[str(path)]) from None
    is_users_own = job.is_flag("job.plugin") or (job.wrote("job.plugin") and not job.source.lies_in_a_run)
    if not is_users_own:
        plugin.require_trust()
    return plugin


def plugin_paths(job: Job) -> list[Path]:
    """The job's plug-in and its helpers, as far as they are on this machine."""
    path = Path(os.path.expanduser(job["job.plugin"] or ""))
    if not path.is_file():
        return []
    return list(Plugin.read(path.absolute()).files)
