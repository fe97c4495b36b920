"""The loss of each sequence of a training step, for finding the batch behind a spike. torch is imported late."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oellm import console
from oellm.evaluation.metrics import finite
from oellm.run.checkpoint_folder import step_folders, step_of
from oellm.run.folder import RunFolder
from oellm.weights.stored import StoredModel, describe


def weights_for_step(run: RunFolder, parent: Path | None, step: int) -> StoredModel | None:
    """The newest weights from before the step, which have not seen its batch. Failing that, the oldest later ones."""
    own = step_folders(run.checkpoints)  # The newest first.
    for path in own:
        if step_of(path) < step:
            return describe(path)
    if parent and parent.is_dir():
        return describe(parent)
    return describe(own[-1]) if own else None


def sequence_losses(stored: StoredModel, sequences: Sequence[dict[str, Any]]) -> list[float | None]:
    """The mean cross-entropy of each sequence. It is None without a target, and where it is not finite."""
    from oellm.evaluation import standalone

    device = standalone.choose_device("auto")
    length = len(sequences[0]["inputs"])
    scorer = standalone.scorer_of(standalone.open_model(stored, length, device, standalone.default_dtype(device)))
    losses = []
    with console.progress("losses", len(sequences), " sequences") as progress:
        for sequence in sequences:
            inputs, labels, positions = (np.array([sequence[name]]) for name in ("inputs", "labels", "positions"))
            by_token = scorer.forward(inputs, labels, positions)[labels >= 0][:, 0]
            losses.append(finite(by_token.mean(dtype=np.float64)) if len(by_token) else None)
            progress.update(1)
    return losses
