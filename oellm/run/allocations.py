"""Reading `provenance.json`: the allocations that a run has had."""

from __future__ import annotations

from typing import Any

from oellm.config.run_place import recorded_allocations
from oellm.errors import UserError
from oellm.run.folder import RunFolder


def read_allocations(run: RunFolder) -> list[dict[str, Any]]:
    """The run's allocations, the oldest first."""
    allocations = recorded_allocations(run.path)
    for entry in allocations:
        # Only a run's copy of a plug-in needs the user's consent, so `reproduce` would run any other file unasked.
        # Settings are stored by dotted key. A nested table "job" could name a plug-in too.
        settings = entry.get("settings", {})
        if "job" in settings or (settings.get("job.plugin") and not entry.get("plugin")):
            raise UserError(f"{run.provenance} may name a plug-in and no copy of it, so oellm did not write it.")
    return allocations


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    """For each key whose value differs, [old, new]."""
    return {key: [old.get(key), new.get(key)] for key in {**old, **new} if old.get(key) != new.get(key)}


def allocation_of_step(allocations: list[dict[str, Any]], step: int) -> dict[str, Any] | None:
    """The last allocation that trained a step."""
    for entry in reversed(allocations):
        if entry["cursor"]["step"] < step:
            return entry
    return None
