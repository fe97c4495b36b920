"""Writing `provenance.json`: for each allocation, the software, hardware, data and settings that it ran with."""

from __future__ import annotations

import os
import platform
from dataclasses import asdict
from typing import Any

from oellm.config.job import Job
from oellm.config.schema import KEYS
from oellm.files import read_record, sha256_file, sha256_json, write_record
from oellm.places import IS_CHECKOUT, PACKAGE
from oellm.planning.plan import Plan
from oellm.run.allocations import differences, read_allocations
from oellm.run.checkpoint_folder import Progress
from oellm.run.folder import now
from oellm.run.layout import Layout
from oellm.versions import image_record, installed_packages, revision, versions


def code_record() -> dict[str, Any]:
    """The digest is of the package as it runs, so it shows edits that no commit holds."""
    sources = {str(path.relative_to(PACKAGE)): sha256_file(path) for path in PACKAGE.rglob("*.py")}
    image = image_record()
    commit = image["commit"] if image and not IS_CHECKOUT else revision().commit
    return {"commit": commit, "sha256": sha256_json(sources)}


def _users_job_file(job: Job) -> str | None:
    """Not a frozen copy of it."""
    submission = job.path.with_name("submission.json")
    if job.lies_in_a_run and submission.exists():
        return read_record(submission).get("job_file")
    return None if job.lies_in_a_run else str(job.path.resolve())


def record_allocation(plan: Plan, layout: Layout, start: Progress, hardware: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that differ from the allocation before, each as [old, new]."""
    earlier, settings = read_allocations(plan.run), plan.job.values
    plugin = {"name": plan.plugin.path.name, "sha256": plan.plugin.digest} if plan.plugin else None
    defaults = {name: key.default for name, key in KEYS.items()}  # For keys that are younger than the run.
    changed = differences({**defaults, **earlier[-1]["settings"]}, settings) if earlier else {}
    if earlier and earlier[-1]["plugin"] != plugin:
        changed["plugin"] = [earlier[-1]["plugin"], plugin]
    entry = {
        "allocation": layout.allocation,
        "started": now(),
        **versions(),
        "code": code_record(),
        "image_file": os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER"),
        "hardware": {
            "host": platform.node(),
            "machine": platform.machine(),
            **hardware,
            "nodes": layout.nodes,
            "ranks": plan.ranks,
        },
        "tokenizer": plan.tokenizer.record(),
        "data": {name: source.summary() for name, source in plan.dataset.sources.items()},
        "plugin": plugin,
        "parent": start.parent,
        "cursor": asdict(start.cursor),
        "schedule_start": start.schedule_start,
        "schedule_steps": plan.schedule.steps,
        "job_file": _users_job_file(plan.job),
        "readings": plan.identity.get("readings"),
        "mix": plan.dataset.mix,
        "changed": changed,
        "settings": settings,
        "packages": installed_packages(),
    }
    write_record(plan.run.provenance, {"allocations": [*earlier, entry]})
    return changed
