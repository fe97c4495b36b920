"""Fit the validation sets that a job takes from a checkpoint to the data that it names itself. Torch-free."""

from __future__ import annotations

from typing import Any

from oellm.config.job import Job
from oellm.data.loading.dataset import Dataset
from oellm.data.loading.hold_out import count_documents
from oellm.run.checkpoint_folder import Saved

DATASETS, SPLIT_SAMPLES = "validation.datasets", "validation.split_samples"


def fit_inherited_sets(job: Job, dataset: Dataset, saved: Saved) -> None:
    if job[DATASETS] and not job.wrote(DATASETS):
        tables = [_with_todays_source(job, table, dataset, saved) for table in job[DATASETS]]
        job[DATASETS] = [table for table in tables if table is not None]
        if not any(job[key] for key in (DATASETS, SPLIT_SAMPLES, "validation.data_prefix")):  # No set is left.
            for key in ("validation.enable", "validation.data_source"):
                if not job.wrote(key):
                    job[key] = job.keys[key].default
        for table in job[DATASETS]:
            if "split_samples" in table:
                table["split_samples"] = _affordable(job, table["split_samples"], dataset, saved, table.get("source"))
    if not job.wrote(SPLIT_SAMPLES):
        job[SPLIT_SAMPLES] = _affordable(job, job[SPLIT_SAMPLES], dataset, saved, None)


def _with_todays_source(job: Job, table: dict[str, Any], dataset: Dataset, saved: Saved) -> dict[str, Any] | None:
    """A set follows its source to a new name, and leaves the job with it."""
    if "source" not in table:
        return dict(table)
    name = table["source"]
    digest = saved.identity["sources"].get(name, {}).get("digest")
    same = [other for other, source in dataset.sources.items() if source.corpus.digest == digest]
    if same and name not in same:
        return {**table, "source": same[0]}
    if name in dataset.sources:
        return dict(table)
    job.warn(DATASETS, f'of {saved.path} has a set from "{name}", which is no source here. That set is left out.')
    return None


def _affordable(job: Job, count: int, dataset: Dataset, saved: Saved, only: str | None) -> int:
    """A hold-out that suited a large corpus must not take most of the small one that a branch brings."""
    known = {source["digest"] for source in saved.identity["sources"].values()}
    for name, source in dataset.sources.items():
        documents = count_documents(source)
        if only in (None, name) and source.corpus.digest not in known and 2 * count > documents:
            fewer = max(1, documents // 10)
            job.warn(SPLIT_SAMPLES, f'= {count} of {saved.path} is too many for "{name}". {fewer} are held out.')
            count = fewer
    return count
