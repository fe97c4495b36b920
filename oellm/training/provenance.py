"""`provenance.json`: for each allocation, the software, hardware, data and settings that it ran with."""

from __future__ import annotations

import os
import platform
from dataclasses import asdict
from typing import Any

from oellm.data.mixing import Cursor, Timeline
from oellm.files import read_record, write_record
from oellm.training.layout import Layout
from oellm.training.plan import Plan
from oellm.training.run_folder import RunFolder, now
from oellm.versions import installed_packages, versions


def read_allocations(run: RunFolder) -> list[dict[str, Any]]:
    return read_record(run.provenance)["allocations"] if run.provenance.exists() else []


def record_allocation(plan: Plan, layout: Layout, start: Cursor, device_name: str) -> dict[str, Any]:
    """Returns the settings that differ from the allocation before, each as [old, new]."""
    earlier, settings = read_allocations(plan.run), plan.job.values
    before = earlier[-1]["settings"] if earlier else {}
    changed = {key: [before[key], value] for key, value in settings.items() if before.get(key, value) != value}
    entry = {
        "allocation": layout.allocation,
        "started": now(),
        **versions(),
        "image_file": os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER"),
        "hardware": {
            "host": platform.node(),
            "machine": platform.machine(),
            "device": device_name,
            "nodes": layout.nodes,
            "ranks": plan.ranks,
        },
        "tokenizer": plan.tokenizer.record(),
        "data": {name: source.summary() for name, source in plan.dataset.sources.items()},
        "cursor": asdict(start),
        "mix": plan.dataset.mix,
        "changed": changed,
        "settings": settings,
        "packages": installed_packages(),
    }
    write_record(plan.run.provenance, {"allocations": [*earlier, entry]})
    return changed


def timeline_of_step(plan: Plan, step: int) -> Timeline:
    """A step that is already trained had the batch size and the mix of its allocation, not today's."""
    if not plan.resumes or step > plan.resumes.cursor.step:
        return plan.timeline()
    entries = [entry for entry in read_allocations(plan.run) if entry["cursor"]["step"] < step]
    if not entries:
        return plan.timeline(Cursor())
    entry = entries[-1]
    start = Cursor.from_record(entry["cursor"])
    return Timeline(start, entry["mix"], entry["settings"]["training.global_batch_size"])
