"""What `torch.compile` made, kept in the user's cache. A restart lands on other nodes, whose own caches are empty."""

from __future__ import annotations

import logging
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from oellm.config.job import Job
from oellm.config.schema import key_of
from oellm.files import sha256_json, user_cache, write_bytes
from oellm.parallel.collectives import from_every_rank

KEPT_JOBS = 20
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompileSettings:
    """Whether a job compiles, and what its compiled code depends on."""

    enable: bool
    code_settings: dict[str, Any]
    plugin_digest: str | None

    @classmethod
    def of(cls, job: Job, plugin_digest: str | None) -> CompileSettings:
        code_settings = {key: value for key, value in job.values.items() if key_of(key).shapes_compiled_code}
        return cls(job["compile.enable"], code_settings, plugin_digest)


class CompileCache:
    """The files of compiled code for one kind of job. Failing to read or write them only costs time.

    A graph serves only the GPU number for which it was compiled, and each pipeline stage has graphs of its own.
    So there is one file for each stage and each GPU of a node.
    """

    def __init__(self, settings: CompileSettings, device_name: str, device: torch.device, stage: int) -> None:
        # The name only finds a likely file. torch checks each graph in it against the code and the settings.
        digest = sha256_json([settings.code_settings, settings.plugin_digest, torch.__version__, device_name])
        self.path = user_cache() / "compiled" / f"{digest[:24]}-stage{stage}-{device.type}{device.index or 0}.bin"
        self._is_enabled = settings.enable

    def load(self) -> None:
        if not self._is_enabled:
            return
        try:
            if _is_private(self.path) and torch.compiler.load_cache_artifacts(self.path.read_bytes()):
                log.info("Took compiled code from %s.", self.path)
        except Exception as error:  # Compiling again gives the same.
            log.warning("Cannot use %s (%s).", self.path, error)

    def save(self) -> None:
        """All ranks call this together, after a step. Of those that share a file, the first writes it."""
        if not self._is_enabled:
            return
        if from_every_rank(self.path.name).index(self.path.name) != dist.get_rank():
            return
        artifacts = torch.compiler.save_cache_artifacts()
        if not artifacts:
            return
        code, _ = artifacts
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_bytes(self.path, code)
            if dist.get_rank() == 0:
                _remove_old_jobs(self.path.parent)
        except OSError as error:
            log.warning("Cannot keep compiled code in %s (%s), so a restart compiles again.", self.path, error.strerror)


def _remove_old_jobs(folder: Path) -> None:
    newest_first = sorted(folder.glob("*.bin"), key=os.path.getmtime, reverse=True)
    job_of = {path: path.stem.partition("-")[0] for path in newest_first}
    kept_jobs = list(dict.fromkeys(job_of.values()))[:KEPT_JOBS]
    for path, job in job_of.items():
        if job not in kept_jobs:
            path.unlink(missing_ok=True)


def _is_private(path: Path) -> bool:
    """Whether only this user can have written the file. It is code, and the cache may lie in a shared folder."""
    if not path.exists():
        return False
    folder = path.parent.stat()
    is_own = folder.st_uid == path.stat().st_uid == os.getuid()
    is_open_to_others = folder.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return is_own and not is_open_to_others
