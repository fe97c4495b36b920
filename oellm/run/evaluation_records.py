"""Which evaluations of a step are in metrics.jsonl already. An evaluation's kind is "validation" or "benchmarks"."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from oellm.files import sha256_json
from oellm.run.checkpoint_folder import Saved
from oellm.run.folder import RunFolder

SETTINGS = "settings"  # The field of an evaluation's line that holds `digest_of_settings`.
_WITHOUT_EFFECT_ON_SCORES = ("enable", "freq", "batch_size", "local_batch_size", "sequences_per_step", "folder")


def digest_of_settings(kind: str, settings: Mapping[str, Any]) -> str:
    """A digest of the keys that decide what an evaluation scores."""
    deciding = {
        name: value
        for name, value in settings.items()
        if name.startswith(f"{kind}.") and name.split(".")[1] not in _WITHOUT_EFFECT_ON_SCORES
    }
    return sha256_json(deciding)[:12]


def missing_evaluations(kinds: Iterable[str], settings: Mapping[str, Any], run: RunFolder, saved: Saved) -> list[str]:
    """Those of `kinds` that a stop or a kill cut short at the saved step, or that were scored with other settings."""
    step = saved.cursor.step
    newest_first = itertools.takewhile(lambda line: line["step"] >= step, run.read_latest_metrics())
    lines_of_step = [line for line in newest_first if line["step"] == step]
    missing = []
    for kind in kinds:
        lines = [line for line in lines_of_step if kind in line]
        if not lines:
            missing.append(kind)
            continue
        # A line that does not name its settings had those of the checkpoint.
        scored_with = lines[0].get(SETTINGS) or digest_of_settings(kind, saved.settings)
        if scored_with != digest_of_settings(kind, settings):
            missing.append(kind)
    return missing
