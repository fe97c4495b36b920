"""A job's plug-in. Its bytes are read once, so the ranks run what was checked and what the run folder keeps."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from oellm.config.job import Job
from oellm.errors import UserError
from oellm.models.shape import ModelError
from oellm.plugin_loading.trust import require_trust


@dataclass(frozen=True)
class Plugin:
    path: Path
    source: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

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
            place = str(self.path)
            for frame in traceback.extract_tb(error.__traceback__):
                if frame.filename == str(self.path):
                    place = f"{self.path}, line {frame.lineno}"
            raise UserError(f"{place}: {type(error).__name__}: {error}") from None


@functools.cache
def _run(plugin: Plugin) -> ModuleType:
    """Run the plug-in's bytes as a module, once in a process."""
    module = ModuleType(f"oellm_plugin_{plugin.digest[:12]}")
    module.__file__ = str(plugin.path)
    sys.modules[module.__name__] = module
    with plugin.blamed():
        exec(compile(plugin.source, plugin.path, "exec", dont_inherit=True), vars(module))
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
        plugin = Plugin(path, path.read_bytes())
    except OSError as error:
        raise job.error("job.plugin", f"cannot be read: {path}: {error.strerror}.", unreadable=[str(path)]) from None
    is_users_own = job.is_flag("job.plugin") or (job.wrote("job.plugin") and not job.source.lies_in_a_run)
    if not is_users_own:
        require_trust(path, plugin.digest)
    return plugin
