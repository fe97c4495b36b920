"""A job's `[validation]`, checked and indexed, and the training data that it leaves. Torch-free."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from oellm.config.job import Job
from oellm.data import hold_out
from oellm.data.corpus import open_corpus
from oellm.data.dataset import SOLE_SOURCE, Dataset, Source, open_dataset
from oellm.data.tokenizer import Tokenizer
from oellm.errors import UserError, suggestion
from oellm.evaluation.validation_rows import Rows, ValidationSet
from oellm.run.checkpoint_folder import Saved

SOLE_SET = "validation"
# An entry of `validation.datasets` takes each of these from `[validation]` unless it has its own.
_SET_KEYS = (
    "data_prefix",
    "data_source",
    "split_samples",
    "eval_mode",
    "max_eval_samples",
    "steps",
    "local_batch_size",
)


def open_validation(job: Job, dataset: Dataset, tokenizer: Tokenizer) -> tuple[list[ValidationSet], Dataset]:
    """Documents are held out even while validation is off, so that it can be switched on later."""
    for table in job["validation.datasets"]:
        if "data_prefix" in table:
            table["data_prefix"] = [str(Path(path).expanduser().absolute()) for path in table["data_prefix"]]
    entries = _entries(job.values)
    for entry in entries:
        _check(job, entry, dataset, [other["name"] for other in entries])
    if not job["validation.enable"] and not job.wrote("validation.enable"):
        for name in ("data_prefix", "datasets", "split_samples"):
            job.warn_if_changed(f"validation.{name}", "on what is reported, until validation.enable is true")
    sets = [_open(job, entry, dataset, tokenizer) for entry in entries if job["validation.enable"]]
    sources = {
        name: hold_out.without_last_documents(source, count) if (count := _held_out(job.values, name)) else source
        for name, source in dataset.sources.items()
    }
    return sets, replace(dataset, sources=sources)


def check_same_hold_out(job: Job, dataset: Dataset, saved: Saved, continues: bool) -> None:
    """`saved` has the weights that the run goes on from; with `continues`, its place in the data too."""
    key = "validation.datasets" if job["validation.datasets"] else "validation.split_samples"
    for name, source in dataset.sources.items():
        now, was = _held_out(job.values, name), _held_out(saved.settings, name)
        if saved.identity["sources"].get(name, {}).get("digest") != source.corpus.digest or now == was:
            continue
        change = f'holds out {now} documents of "{name}", and {saved.path} held out {was}'
        if continues:
            raise job.error(key, f"{change}. Restore it, or validate on files of their own.")
        if now > was:
            job.warn(key, f"{change}, so the weights may have seen some of them.")


def _entries(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    base = {name: settings.get(f"validation.{name}") for name in _SET_KEYS}
    tables = settings.get("validation.datasets") or [{"name": SOLE_SET}]
    return [{"name": f"dataset_{number}", **base, **table} for number, table in enumerate(tables)]


def _held_out(settings: Mapping[str, Any], source: str) -> int:
    splits = [entry for entry in _entries(settings) if entry["data_source"] == "split"]
    return max((entry["split_samples"] for entry in splits if entry.get("source", source) == source), default=0)


def _error(job: Job, entry: dict[str, Any], key: str, problem: str) -> UserError:
    if job["validation.datasets"]:
        return job.error("validation.datasets", f'entry "{entry["name"]}": {key} {problem}')
    return job.error(f"validation.{key}", problem)


def _split_from(entry: dict[str, Any], dataset: Dataset) -> dict[str, Source]:
    return {name: source for name, source in dataset.sources.items() if entry.get("source", name) == name}


def _check(job: Job, entry: dict[str, Any], dataset: Dataset, names: list[str]) -> None:
    if names.count(entry["name"]) > 1 or not re.fullmatch(r"[\w.-]+", entry["name"]):
        raise _error(job, entry, "name", "must be unique, and made of letters, digits, dots, dashes and underscores.")
    for key in ("max_eval_samples", "steps"):
        if entry[key] == 0:
            raise _error(job, entry, key, "must be -1 or at least 1, not 0.")
    if entry["data_source"] != "split":
        if "source" in entry or (entry["split_samples"] and not job["validation.datasets"]):
            raise _error(job, entry, "source" if "source" in entry else "split_samples", 'needs data_source = "split".')
        return
    if not (sources := _split_from(entry, dataset)):
        hint = suggestion(entry["source"], dataset.sources)
        raise _error(job, entry, "source", f"must be one of {', '.join(dataset.sources)}.{hint}")
    for name, source in sources.items():
        count = hold_out.count_documents(source)
        if not 0 < entry["split_samples"] < count:
            raise _error(job, entry, "split_samples", f'must be from 1 to {count - 1}: "{name}" has {count} documents.')


def _open(job: Job, entry: dict[str, Any], dataset: Dataset, tokenizer: Tokenizer) -> ValidationSet:
    if entry["data_source"] == "split":
        sources = [hold_out.last_documents(s, entry["split_samples"]) for s in _split_from(entry, dataset).values()]
    else:
        sources = [_own_files(job, entry, dataset, tokenizer)]
    training_rows = job["training.local_batch_size"]
    batch_rows = entry["local_batch_size"] if entry["local_batch_size"] > 0 else training_rows
    if job["parallelism.pipeline_parallel_degree"] > 1 and batch_rows != training_rows:
        raise _error(job, entry, "local_batch_size", "must be that of training in a pipeline. Remove it.")
    found = ValidationSet(
        entry["name"],
        sources,
        by_document=entry["eval_mode"] == "document",
        most_documents=entry["max_eval_samples"] if entry["max_eval_samples"] > 0 else None,
        most_rows=entry["steps"] * job["training.global_batch_size"] if entry["steps"] > 0 else None,
        batch_rows=batch_rows,
    )
    if not Rows(found, dataset.seq_len, dataset.mask_eot_loss).count:
        raise _error(job, entry, "data_prefix", "holds no token to predict. Give it more text.")
    return found


def _own_files(job: Job, entry: dict[str, Any], dataset: Dataset, tokenizer: Tokenizer) -> Source:
    if not entry["data_prefix"]:
        remedy = 'Name token files, or hold documents out with data_source = "split" and split_samples.'
        raise _error(job, entry, "data_prefix", f"is not set. {remedy}")
    try:
        corpus = open_corpus(entry["data_prefix"], job["data.cache_dir"])
    except UserError as error:
        raise _error(job, entry, "data_prefix", f"cannot be read: {error}") from None
    trained_on = {file.bin_sha256: file for source in dataset.sources.values() for file in source.corpus.files}
    for file in corpus.files:
        if file.tokens and (twin := trained_on.get(file.bin_sha256)):
            raise _error(
                job, entry, "data_prefix", f'holds the training data {twin.prefix}. Use data_source = "split".'
            )
    # The same checks of the tokenizer, and the same EOS, as for training data.
    as_training = copy.copy(job)
    as_training.values = {**job.values, "data.chunks_dir": list(entry["data_prefix"]), "data.packing": "concat"}
    as_training.values |= {key: [] for key in ("data.data_prefix", "data.sources", "data.mix")}
    return open_dataset(as_training, tokenizer, job["model.vocab_size"]).sources[SOLE_SOURCE]
