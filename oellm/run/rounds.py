"""Which rounds of validation and of benchmarks a step still lacks. Torch-free."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from oellm.files import sha256_json
from oellm.run.checkpoint_folder import Saved
from oellm.run.folder import RunFolder

SETTINGS = "settings"  # The field of a round's line in metrics.jsonl.
_NO_BEARING = ("enable", "freq", "batch_size", "local_batch_size", "sequences_per_step", "folder")


def digest_of_settings(kind: str, settings: Mapping[str, Any]) -> str:
    """Of the keys that decide what a round scores. `kind` is "validation" or "benchmarks"."""
    own = {name: value for name, value in settings.items() if name.startswith(f"{kind}.")}
    return sha256_json({name: value for name, value in own.items() if name.split(".")[1] not in _NO_BEARING})[:12]


def missing_rounds(kinds: Iterable[str], settings: Mapping[str, Any], run: RunFolder, saved: Saved) -> list[str]:
    """Of `kinds`, those that a stop or a kill cut short at the saved step, or that scored something else."""
    step = saved.cursor.step
    latest = itertools.takewhile(lambda line: line["step"] >= step, run.read_latest_metrics())
    lines = [line for line in latest if line["step"] == step]
    missing = []
    for kind in kinds:
        # A line that does not name its settings had those of the checkpoint.
        scored = [line.get(SETTINGS) or digest_of_settings(kind, saved.settings) for line in lines if kind in line]
        if scored[:1] != [digest_of_settings(kind, settings)]:
            missing.append(kind)
    return missing
