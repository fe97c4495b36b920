"""One run in Weights & Biases across restarts. Where its server cannot be used, the run is kept for `wandb sync`."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import uuid
from collections.abc import Mapping
from typing import Any, Literal

from oellm.errors import first_line
from oellm.files import read_record, write_record
from oellm.planning.plan import Plan

START_SECONDS, FINISH_SECONDS = 20, 20
log = logging.getLogger(__name__)


class WandbRun:
    """`start`, `log` and `finish` may take long or raise, so a `Background` calls them."""

    def __init__(self, plan: Plan, is_online: bool) -> None:
        self._folder, self._is_online = plan.run.path, is_online
        self._project = plan.job["metrics.wandb_project"] or os.environ.get("WANDB_PROJECT") or "oellm"
        self._config = plan.job.tables()
        self._run: Any = None
        if not is_online:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Offline means that nothing leaves the node.
        # Not in the thread, beside the trainer's own imports. If it fails, `start` fails again and says so.
        with contextlib.suppress(Exception):
            importlib.import_module("wandb")

    def start(self) -> None:
        try:
            self._run = self._init("online" if self._is_online else "offline")
        except Exception as error:  # No key, no network, or an outage.
            if not self._is_online:
                raise
            log.warning(
                "Weights & Biases cannot start online, so it logs offline (%s). Upload it with `wandb sync %s`.",
                first_line(error).rstrip("."),
                self._folder / "wandb/offline-run-*",
            )
            importlib.import_module("wandb").teardown()  # Its service would go on holding the run's id.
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
