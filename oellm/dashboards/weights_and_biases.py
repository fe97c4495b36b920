"""One run in Weights & Biases across restarts. Where its server cannot be used, the run is kept for `wandb sync`."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from oellm.errors import first_line
from oellm.files import read_record, write_record

START_SECONDS = 20
FINISH_SECONDS = 20
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WandbSettings:
    run_folder: Path
    is_online: bool
    project: str | None
    config: dict[str, Any]  # The job, as W&B shows it.


class WandbRun:
    """The calls of the package `wandb`. `start`, `log` and `finish` may hang or raise, so a thread makes them."""

    def __init__(self, settings: WandbSettings) -> None:
        self._folder = settings.run_folder
        self._is_online = settings.is_online
        self._project = settings.project or os.environ.get("WANDB_PROJECT") or "oellm"
        self._config = settings.config
        self._run: Any = None
        if not settings.is_online:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Offline means that nothing leaves the node.
        # In the thread, this import would race with those of training. If it fails, `start` fails again and says so.
        with contextlib.suppress(Exception):
            importlib.import_module("wandb")

    def start(self) -> None:
        if not self._is_online:
            self._run = self._init("offline")
            return
        try:
            self._run = self._init("online")
        except Exception as error:  # No key, no network, or an outage.
            log.warning(
                "Weights & Biases cannot start online, so it logs offline (%s). Upload it with `wandb sync %s`.",
                first_line(error).rstrip("."),
                self._folder / "wandb/offline-run-*",
            )
            importlib.import_module("wandb").teardown()  # Its service would keep holding the run's id.
            self._run = self._init("offline")

    def log(self, tags: Mapping[str, Any], step: int) -> None:
        self._run.log(tags, step=step)

    def finish(self) -> None:
        try:
            self._run.finish()
        except TimeoutError:
            folder = os.path.dirname(self._run.dir)
            log.warning("Weights & Biases did not take all of the run. Upload the rest with `wandb sync %s`.", folder)

    def _init(self, mode: Literal["online", "offline"]) -> Any:
        import wandb

        record = self._folder / "wandb/id.json"
        record.parent.mkdir(exist_ok=True)
        if not record.exists():
            write_record(record, {"id": uuid.uuid4().hex[:16]})
        settings = wandb.Settings(
            console="off",
            silent=True,
            x_disable_meta=True,  # Its description of the machine would hold every SLURM_ variable, SLURM_JWT too.
            disable_git=True,
            init_timeout=START_SECONDS,
            login_timeout=START_SECONDS,
            finish_timeout=FINISH_SECONDS,
            finish_timeout_raises=True,
        )
        return wandb.init(
            id=read_record(record)["id"],
            resume="allow" if mode == "online" else None,
            mode=mode,
            project=self._project,
            name=os.environ.get("WANDB_NAME") or self._folder.name,
            dir=str(self._folder),
            config=self._config,
            allow_val_change=True,
            settings=settings,
        )
