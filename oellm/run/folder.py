"""The files of a run. Torch-free, so that a login node can read them."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from oellm.data.tokenizer import FILES as TOKENIZER_FILES
from oellm.data.tokenizer import Tokenizer
from oellm.errors import UserError
from oellm.files import FORMAT_VERSION, aside, read_record, write_bytes, write_record, write_text
from oellm.run import trust
from oellm.run.plugin_file import Plugin


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.toml"
        self.provenance = self.path / "provenance.json"
        self.status = self.path / "status.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoint"
        self.tokenizer = self.path / "tokenizer"
        self.logs = self.path / "logs"
        self._superseded = self.logs / "metrics-superseded.jsonl"
        self.stop = self.path / "STOP"
        self.lock = self.path / ".lock"

    def obstacle(self) -> str | None:
        """Why a run cannot be written here, if it cannot."""
        existing = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not existing.is_dir():
            return f"{existing} is not a folder"
        if not os.access(existing, os.W_OK | os.X_OK):
            return f"{existing} is not writable"
        # The lock is the first thing that a run creates, and the provenance marks a copy of a run.
        owned = (self.config, self.status, self.metrics, self.checkpoints, self.tokenizer)
        taken = [path for path in owned if path.exists()]
        if taken and not self.lock.exists() and not self.provenance.exists():
            return f"{taken[0]} exists, and no oellm run wrote it"
        return None

    def read_status(self) -> dict[str, Any]:
        return read_record(self.status) if self.status.exists() else {}

    def write_status(self, state: str, step: int, **details: Any) -> None:
        write_record(self.status, {"state": state, "step": step, **details, "updated": now()})

    def keep_tokenizer(self, tokenizer: Tokenizer) -> None:
        """A run stays usable after the tokenizer's own folder is purged."""
        if self.tokenizer.exists():
            return
        draft = aside(self.tokenizer)
        draft.mkdir()
        for name in TOKENIZER_FILES:
            is_main = name == "tokenizer.json" and tokenizer.file.name != "vocab.json"
            source = tokenizer.file if is_main else tokenizer.file.with_name(name)
            if source.is_file():
                shutil.copyfile(source, draft / name)
        draft.rename(self.tokenizer)

    def plugin_copy(self, name: str, digest: str) -> Path:
        """A version that the run has used, if the user trusts it."""
        if not (copy := self._plugin_place(name, digest)).is_file():
            raise UserError(f"{self.path} was trained with the plug-in {copy}, which is missing. Restore it.")
        trust.require_trust(copy)
        return copy

    def keep_plugin(self, plugin: Plugin) -> None:
        copy = self._plugin_place(plugin.path.name, plugin.digest)
        copy.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(copy, plugin.source)
        trust.remember(plugin.digest)

    def _plugin_place(self, name: str, digest: str) -> Path:
        return self.path / "plugin" / digest[:12] / name

    def append_metrics(self, lines: list[dict[str, Any]]) -> None:
        with self.metrics.open("a") as file:
            file.writelines(json.dumps({**line, "format_version": FORMAT_VERSION}) + "\n" for line in lines)

    def read_metrics(self) -> list[dict[str, Any]]:
        return _read_lines(self.metrics)

    def read_superseded_metrics(self) -> list[dict[str, Any]]:
        return _read_lines(self._superseded)

    def rewind_metrics(self, step: int) -> None:
        """Steps after `step` are about to be trained again. Their old lines move to the logs."""
        lines = self.read_metrics()
        if later := [line for line in lines if line["step"] > step]:
            with self._superseded.open("a") as file:
                file.writelines(json.dumps(line) + "\n" for line in later)
        write_text(self.metrics, "".join(json.dumps(line) + "\n" for line in lines if line["step"] <= step))

    def request_stop(self, allocation: str | None, reason: str) -> None:
        write_record(self.stop, {"allocation": allocation, "reason": reason})

    def read_stop(self) -> dict[str, Any] | None:
        """A STOP that names no allocation, such as one made by `touch`, is the user's."""
        try:
            return {"allocation": None, "reason": "user", **read_record(self.stop)}
        except FileNotFoundError:
            return None
        except UserError:
            return {"allocation": None, "reason": "user"}


def _read_lines(path: Path) -> list[dict[str, Any]]:
    """Leaves out a line that is still being written, or that a kill cut short."""
    lines = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for text in file:
            with contextlib.suppress(ValueError):
                lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and isinstance(line.get("step"), int)]
