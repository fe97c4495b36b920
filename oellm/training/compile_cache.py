"""What `torch.compile` made, kept in the user's cache. A restart lands on other nodes, whose own caches are empty."""

from __future__ import annotations

import logging
import os
import stat
from pathlib import Path

import torch

from oellm.files import sha256_json, user_cache, write_bytes
from oellm.planning.plan import Plan

KEPT_FILES = 20
_SHAPES_THE_CODE = (
    *("model.", "plugin.", "parallelism.", "activation_checkpoint.", "compile.", "quantize.", "debug.deterministic"),
    *("training.seq_len", "training.local_batch_size", "training.loss_chunk_tokens", "training.mixed_precision"),
)
log = logging.getLogger(__name__)


class CompileCache:
    def __init__(self, plan: Plan, device_name: str) -> None:
        # The name only finds a likely file. torch checks each graph in it against the code and the settings.
        settings = {key: value for key, value in plan.job.values.items() if key.startswith(_SHAPES_THE_CODE)}
        digest = sha256_json([settings, plan.plugin and plan.plugin.digest, torch.__version__, device_name])
        self.path = user_cache() / "compiled" / f"{digest[:24]}.bin"
        self._is_used = plan.job["compile.enable"]

    def load(self) -> None:
        try:
            if (
                self._is_used
                and _is_ours_alone(self.path)
                and torch.compiler.load_cache_artifacts(self.path.read_bytes())
            ):
                log.info("Took compiled code from %s.", self.path)
        except Exception as error:  # Compiling again gives the same.
            log.warning("Cannot use %s (%s).", self.path, error)

    def save(self) -> None:
        """After a step, by a rank that has the head."""
        if not self._is_used or not (made := torch.compiler.save_cache_artifacts()):
            return
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_bytes(self.path, made[0])
            for old in sorted(self.path.parent.glob("*.bin"), key=os.path.getmtime)[:-KEPT_FILES]:
                old.unlink()
        except OSError as error:
            log.warning("Cannot keep compiled code in %s (%s), so a restart compiles again.", self.path, error.strerror)


def _is_ours_alone(path: Path) -> bool:
    """The file is code, and the cache may lie in a project's folder."""
    if not path.exists():
        return False
    folder = path.parent.stat()
    return folder.st_uid == path.stat().st_uid == os.getuid() and not folder.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
