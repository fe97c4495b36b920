"""Reading `provenance.json`: the allocations that a run has had."""

from __future__ import annotations

from typing import Any

from oellm.errors import UserError
from oellm.files import read_record
from oellm.run.folder import RunFolder


def read_allocations(run: RunFolder) -> list[dict[str, Any]]:
    allocations = read_record(run.provenance)["allocations"] if run.provenance.exists() else []
    for entry in allocations:  # `reproduce` would run such a file, and ask for the user's trust only in a copy.
        settings = entry.get("settings", {})
        if "job" in settings or (settings.get("job.plugin") and not entry.get("plugin")):
            raise UserError(f"{run.provenance} may name a plug-in and no copy of it, so oellm did not write it.")
    return allocations


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: [old.get(key), new.get(key)] for key in {**old, **new} if old.get(key) != new.get(key)}


def allocation_of_step(allocations: list[dict[str, Any]], step: int) -> dict[str, Any] | None:
    """The last one to train it."""
    return next((entry for entry in reversed(allocations) if entry["cursor"]["step"] < step), None)
