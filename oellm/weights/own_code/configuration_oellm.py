"""The settings of a model that oellm has exported with its own code."""

# mypy: ignore-errors
from __future__ import annotations

from typing import Any

from transformers import PretrainedConfig


class OellmConfig(PretrainedConfig):
    model_type = "oellm"

    def __init__(
        self,
        shape: dict[str, Any] | None = None,
        job: dict[str, Any] | None = None,
        job_files: dict[str, str] | None = None,
        step: int = 0,
        **others: Any,
    ) -> None:
        self.shape = shape or {}  # The fields of `Shape`.
        self.job = job or {}  # The settings of the run, for its plug-in and for the options of its layers.
        self.job_files = job_files or {}  # The keys that name a file, with that file's place in this folder.
        self.step = step  # The training step of the weights.
        super().__init__(**others)
