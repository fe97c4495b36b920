"""`evaluations/` in a run folder: scores and samples that were made outside training, for the report."""

from __future__ import annotations

import time
from typing import Any

from oellm.errors import UserError
from oellm.files import read_record, write_record
from oellm.run.folder import RunFolder
from oellm.weights.stored import StoredModel

FOLDER = "evaluations"


def run_to_record_in(stored: StoredModel) -> RunFolder:
    if not stored.run:
        raise UserError(f"--record writes into a run folder, and {stored.path} lies in none. Use --json instead.")
    return stored.run


def record(run: RunFolder, values: dict[str, Any]) -> None:
    """Write one file for each record, so that several jobs can score one run at once."""
    (run.path / FOLDER).mkdir(exist_ok=True)
    write_record(run.path / FOLDER / f"{time.time_ns()}-step-{values['step']}.json", values)


def read_records(run: RunFolder) -> list[dict[str, Any]]:
    """Return the records, the oldest first."""
    return [read_record(path) for path in sorted((run.path / FOLDER).glob("*-step-*.json"))]
