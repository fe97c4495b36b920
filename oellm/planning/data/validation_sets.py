"""Open a job's validation sets, and refuse files that have changed or that hold training data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from oellm.config.job import Job
from oellm.data.loading import copies, hold_out
from oellm.data.loading.dataset import Dataset, Source, open_source
from oellm.data.loading.readings import History, unpack
from oellm.data.store.corpus import open_corpus
from oellm.data.store.manifest import read_manifest
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.errors import UserError
from oellm.evaluation.validation_set import ValidationSequences, ValidationSet
from oellm.planning.data.agreement import Earlier, settle_validation
from oellm.planning.data.validation_keys import ENABLE, SEQUENCES_PER_STEP, SetKeys, set_error, set_keys
from oellm.run.checkpoint_folder import Saved

SAMPLE_DOCUMENTS = 256  # This many documents of a set are looked for in the training data.
MOST_SHARED = 1 / 3  # Of a set's tokens. Honest splits of a corpus share some text too.


def open_sets(
    job: Job,
    dataset: Dataset,
    held_out: Mapping[str, Source],
    tokenizer: Tokenizer,
    earlier: Earlier,
    takes_first: bool,
    warnings: list[str],
) -> list[ValidationSet]:
    """`held_out` has what each source gives to validation, of which a set takes the first `split_samples`.

    With `takes_first`, a limit takes a set's first documents, and not a share of each of its parts.
    """
    if not job[ENABLE]:
        return []
    sets = []
    for keys in set_keys(job.values):
        if keys.is_held_out:
            first = np.arange(keys.split_samples)
            sources = [hold_out.only(held_out[name], first) for name in dataset.sources if keys.takes_from(name)]
            sets.append(_build_set(job, keys, sources, takes_first))
        else:
            own = _open_own_files(job, keys, dataset, tokenizer, earlier, warnings)
            sets.append(_build_set(job, keys, [own], takes_first or _is_one_text(own)))
    return sets


def _open_own_files(
    job: Job, keys: SetKeys, dataset: Dataset, tokenizer: Tokenizer, earlier: Earlier, warnings: list[str]
) -> Source:
    if not keys.data_prefix:
        remedy = 'Name token files, or hold documents out with data_source = "split" and split_samples.'
        raise set_error(job, keys.name, "data_prefix", f"is not set. {remedy}")
    try:
        corpus = open_corpus(keys.data_prefix, job["data.cache_dir"], split="validation")
    except UserError as error:
        raise set_error(job, keys.name, "data_prefix", f"cannot be read: {error}", keys.data_prefix) from None
    training = [(source.corpus, source.eos_id) for source in dataset.sources.values()]
    eos_id = settle_validation(job, corpus, training, tokenizer, job["model.vocab_size"], earlier, warnings)
    return open_source(corpus, dataset.seq_len, eos_id, min_doc_len=job["data.min_doc_len"])


def _is_one_text(source: Source) -> bool:
    """Whether it is one token file, which is not known to be made of several inputs."""
    file, *others = source.corpus.files
    if others:
        return False
    if not source.corpus.manifest_of(file):
        return True
    manifest = read_manifest(file.prefix.parent) or {}
    return len(manifest.get("inputs") or []) <= 1


def _build_set(job: Job, keys: SetKeys, sources: list[Source], takes_first: bool) -> ValidationSet:
    training_batch_size = job["training.local_batch_size"]
    batch_size = keys.local_batch_size if keys.local_batch_size > 0 else training_batch_size
    if job["parallelism.pipeline_parallel_degree"] > 1 and batch_size != training_batch_size:
        raise set_error(job, keys.name, "local_batch_size", "must be that of training in a pipeline. Remove it.")
    built = ValidationSet(
        keys.name,
        sources,
        is_held_out=keys.is_held_out,
        by_document=keys.eval_mode == "document",
        max_documents=keys.max_eval_samples if keys.max_eval_samples > 0 else None,
        max_sequences=keys.steps * job[SEQUENCES_PER_STEP] if keys.steps > 0 else None,
        batch_size=batch_size,
        takes_first=takes_first,
    )
    for key, limit in (("max_eval_samples", built.max_documents), ("steps", built.max_sequences)):
        if limit and limit < len(sources) and not takes_first:
            raise set_error(job, keys.name, key, f"is too low to score each of the {len(sources)} sources. Raise it.")
    if not ValidationSequences(built, job["training.seq_len"], job["data.mask_eot_loss"]).count:
        raise set_error(job, keys.name, "data_prefix", "holds no token to predict. Give it more text.")
    return built


def file_digests(sets: Sequence[ValidationSet]) -> dict[str, str]:
    """Return the digest of each set that has files of its own."""
    return {each.name: each.sources[0].corpus.digest for each in sets if not each.is_held_out}


def require_same_files(job: Job, sets: Sequence[ValidationSet], saved: Saved) -> None:
    """Refuse other tokens under the same path in a resumed run, whose validation losses could not be compared."""
    recorded = saved.identity.get("validation", {})
    for name, digest in file_digests(sets).items():
        if name in recorded and recorded[name] != digest:
            remedy = "Restore them, or name the new ones by another path to change the set on purpose."
            raise set_error(job, name, "data_prefix", f"holds other tokens than {saved.path} was scored on. {remedy}")


def require_unseen(job: Job, sets: Sequence[ValidationSet], dataset: Dataset, history: History) -> None:
    """Refuse validation files that hold training data, be it the run's own or an ancestor's."""
    for each in sets:
        if each.is_held_out:
            continue
        (own,) = each.sources
        marks = copies.mark_sample(own, SAMPLE_DOCUMENTS)
        problem = _overlap_with_training(own, marks, dataset) or _overlap_with_earlier_training(own, marks, history)
        if problem:
            remedy = 'Name other files, or hold documents out with data_source = "split".'
            raise set_error(job, each.name, "data_prefix", f"{problem}. {remedy}")


def _overlap_with_training(own: Source, marks: np.ndarray, dataset: Dataset) -> str | None:
    trained_on = {file.bin_sha256: file for source in dataset.sources.values() for file in source.corpus.files}
    for file in own.corpus.files:
        if file.tokens and file.bin_sha256 in trained_on:
            return f"holds the training data {trained_on[file.bin_sha256].prefix}"
    shares = {name: copies.share_in(marks, source) for name, source in dataset.sources.items()}
    share = min(sum(shares.values()), 1)
    if share < MOST_SHARED:
        return None
    names = ", ".join(f'"{name}"' for name in shares if shares[name])
    return f"is largely training data: about {share:.0%} of it is in {names}"


def _overlap_with_earlier_training(own: Source, marks: np.ndarray, history: History) -> str | None:
    keys = [key for key in history.begun() if key not in history.keys.values()]
    sharing_files = history.sharing_files(own.corpus, keys)
    for key in keys:
        reading = history.readings[key]
        has_same_files = key in sharing_files or reading.digest == own.corpus.digest
        if has_same_files or _share_in_reading(own, marks, history, key) >= MOST_SHARED:
            return f"holds data that the weights were trained on earlier, from {', '.join(reading.paths) or key}"
    return None


def _share_in_reading(own: Source, marks: np.ndarray, history: History, key: str) -> float:
    source = history.source_if_there(key)
    if source:
        return copies.share_in(marks, source)
    sample = history.readings[key].sample  # Its files are gone, so its recorded sample is looked for in the set.
    return copies.share_in(unpack(sample), own) if sample else 0
