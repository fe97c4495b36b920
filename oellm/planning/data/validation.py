"""A job's `[validation]`, checked and indexed. Torch-free."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oellm.config.job import Job
from oellm.data.loading import hold_out
from oellm.data.loading.dataset import Dataset, Source, open_source
from oellm.data.store.corpus import open_corpus
from oellm.data.store.manifest import read_manifest
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.errors import UserError, suggestion
from oellm.evaluation.validation_set import ValidationSequences, ValidationSet
from oellm.planning.data.agreement import Earlier, settle_validation
from oellm.planning.data.validation_kept import fit_inherited_sets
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
_NAMING_KEYS = ("validation.data_prefix", "validation.datasets", "validation.split_samples")
ENABLE, SEQUENCES_PER_STEP = "validation.enable", "validation.sequences_per_step"


def settle_keys(job: Job, dataset: Dataset, saved: Saved | None) -> None:
    """Check the keys, and choose those that are open. `saved` is the checkpoint that the run goes on from."""
    if saved:
        fit_inherited_sets(job, dataset, saved)
    for table in job["validation.datasets"]:
        if "data_prefix" in table:
            table["data_prefix"] = [str(Path(path).expanduser().absolute()) for path in table["data_prefix"]]
    entries = _entries(job.values)
    for entry in entries:
        _check(job, entry, dataset, [other["name"] for other in entries])

    if any(job[key] for key in _NAMING_KEYS) and not job.wrote(ENABLE) and not job[ENABLE]:
        is_new = job.is_open(ENABLE) or bool(saved and names_other_sets(job, saved))
        job[ENABLE] = is_new and not (job.is_titan_oellms or job.is_stock)
        if not job[ENABLE]:
            for key in _NAMING_KEYS:
                job.warn_if_changed(key, f"on what is reported, until {ENABLE} is true")

    if not any(entry["steps"] > 0 for entry in entries):
        if job.wrote(SEQUENCES_PER_STEP):
            job.warn_if_changed(SEQUENCES_PER_STEP, "without validation.steps")
    elif job[SEQUENCES_PER_STEP] is None:
        job[SEQUENCES_PER_STEP] = _sequences_per_step(job, saved)


def _sequences_per_step(job: Job, saved: Saved | None) -> int:
    """It is chosen once, so that neither another batch nor more ranks change the text that is scored."""
    key = "training.global_batch_size"
    if saved and any(entry["steps"] > 0 for entry in _entries(saved.settings)):
        return saved.settings.get(SEQUENCES_PER_STEP) or saved.settings[key]
    return job["training.local_batch_size"] if job.is_open(key) else job[key]


def names_other_sets(job: Job, saved: Saved) -> bool:
    return any(job[key] != saved.settings[key] for key in (ENABLE, *_NAMING_KEYS))


def file_digests(sets: list[ValidationSet]) -> dict[str, str]:
    return {found.name: found.sources[0].corpus.digest for found in sets if not found.is_held_out}


def check_same_files(job: Job, sets: list[ValidationSet], saved: Saved) -> None:
    """For a resumed run that names the same sets: its rounds could not be compared."""
    for name, digest in file_digests(sets).items():
        if saved.identity.get("validation", {}).get(name, digest) != digest:
            remedy = "Restore them, or name the new ones by another path to change the set on purpose."
            raise set_error(job, name, "data_prefix", f"holds other tokens than {saved.path} was scored on. {remedy}")


def open_sets(
    job: Job,
    dataset: Dataset,
    held_out: Mapping[str, Source],
    tokenizer: Tokenizer,
    earlier: Earlier,
    takes_first: bool,
) -> list[ValidationSet]:
    """`held_out` has what each source gives to validation, of which a set takes the first `split_samples`."""
    if not job[ENABLE]:
        return []
    sets = []
    for entry in _entries(job.values):
        if entry["data_source"] == "split":
            first = np.arange(entry["split_samples"])
            sources = [hold_out.only(held_out[name], first) for name in _split_from(entry, dataset)]
            sets.append(_open(job, entry, sources, takes_first))
        else:
            own = _own_files(job, entry, dataset, tokenizer, earlier)
            sets.append(_open(job, entry, [own], takes_first or _is_one_text(own)))
    return sets


def _entries(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    base = {name: settings.get(f"validation.{name}") for name in _SET_KEYS}
    tables = settings.get("validation.datasets") or [{"name": SOLE_SET}]
    return [{"name": f"dataset_{number}", **base, **table} for number, table in enumerate(tables)]


def held_out_count(settings: Mapping[str, Any], source: str) -> int:
    """Documents are held out even while validation is off, so that it can be switched on later."""
    splits = [entry for entry in _entries(settings) if entry["data_source"] == "split"]
    return max((entry["split_samples"] for entry in splits if entry.get("source", source) == source), default=0)


def set_error(job: Job, name: str, key: str, problem: str) -> UserError:
    if job["validation.datasets"]:
        return job.error("validation.datasets", f'entry "{name}": {key} {problem}')
    return job.error(f"validation.{key}", problem)


def split_error(job: Job, problem: str) -> UserError:
    return job.error("validation.datasets" if job["validation.datasets"] else "validation.split_samples", problem)


def _error(job: Job, entry: dict[str, Any], key: str, problem: str) -> UserError:
    return set_error(job, entry["name"], key, problem)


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


def _open(job: Job, entry: dict[str, Any], sources: list[Source], takes_first: bool) -> ValidationSet:
    training_rows = job["training.local_batch_size"]
    batch_size = entry["local_batch_size"] if entry["local_batch_size"] > 0 else training_rows
    if job["parallelism.pipeline_parallel_degree"] > 1 and batch_size != training_rows:
        raise _error(job, entry, "local_batch_size", "must be that of training in a pipeline. Remove it.")
    found = ValidationSet(
        entry["name"],
        sources,
        is_held_out=entry["data_source"] == "split",
        by_document=entry["eval_mode"] == "document",
        max_documents=entry["max_eval_samples"] if entry["max_eval_samples"] > 0 else None,
        max_sequences=entry["steps"] * job[SEQUENCES_PER_STEP] if entry["steps"] > 0 else None,
        batch_size=batch_size,
        takes_first=takes_first,
    )
    for key, most in (("max_eval_samples", found.max_documents), ("steps", found.max_sequences)):
        if most and most < len(sources) and not takes_first:
            raise _error(job, entry, key, f"is too low to score each of the {len(sources)} sources. Raise it.")
    if not ValidationSequences(found, job["training.seq_len"], job["data.mask_eot_loss"]).count:
        raise _error(job, entry, "data_prefix", "holds no token to predict. Give it more text.")
    return found


def _is_one_text(source: Source) -> bool:
    """One token file, which is not known to be made of several inputs."""
    file, *others = source.corpus.files
    manifest = read_manifest(file.prefix.parent) if source.corpus.manifest_of(file) else None
    return not others and len((manifest or {}).get("inputs") or []) <= 1


def _own_files(job: Job, entry: dict[str, Any], dataset: Dataset, tokenizer: Tokenizer, earlier: Earlier) -> Source:
    if not entry["data_prefix"]:
        remedy = 'Name token files, or hold documents out with data_source = "split" and split_samples.'
        raise _error(job, entry, "data_prefix", f"is not set. {remedy}")
    try:
        corpus = open_corpus(entry["data_prefix"], job["data.cache_dir"], split="validation")
    except UserError as error:
        raise _error(job, entry, "data_prefix", f"cannot be read: {error}") from None
    training = [(source.corpus, source.eos_id) for source in dataset.sources.values()]
    eos_id = settle_validation(job, corpus, training, tokenizer, job["model.vocab_size"], earlier, job.warnings)
    return open_source(corpus, dataset.seq_len, eos_id, min_doc_len=job["data.min_doc_len"])
