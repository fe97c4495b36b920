"""What a run takes over from the model that it goes on from, beside the weights. Torch-free."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from oellm.config.job import Job
from oellm.data.loading.dataset import Dataset
from oellm.data.store.corpus import Corpus
from oellm.data.store.markers import markers_of
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.errors import UserError
from oellm.run.checkpoint_folder import Saved
from oellm.weights.stored import StoredModel, describe_saved, trained_reading
from oellm.weights.usage import Usage, trained_usage


def reading_of(tokenizer: Tokenizer, saved: Saved | None) -> Tokenizer:
    """The reading of the tokenizer's files that has the checkpoint's vocabulary, if there is one."""
    return tokenizer.as_recorded(saved.identity["tokenizer"]) if saved else tokenizer


def settle_usage(
    job: Job,
    tokenizer: Tokenizer,
    dataset: Dataset,
    resumes: Saved | None,
    parent: Saved | None,
    imported: StoredModel | None,
) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer as the run's model is to be used, and what its checkpoints record of that."""
    sources = list(dataset.sources.values())
    corpora = [source.corpus for source in sources]
    if resumes:
        tokenizer = _require_trained_reading(job, tokenizer, resumes)
        usage = _usage_of(describe_saved(resumes), tokenizer, corpora)
        return usage.applied_to(tokenizer), asdict(usage)

    makers = [manifest["tokenizer"] for corpus in corpora for manifest in corpus.manifests.values()]
    if maker := next(filter(None, makers), None):
        tokenizer = tokenizer.with_rules_of(maker) or tokenizer
    elif parent:
        tokenizer = _require_trained_reading(job, tokenizer, parent)
    markers = [markers_of(corpus, tokenizer) for corpus in corpora]
    sizes = [sum(file.tokens for file in corpus.files) for corpus in corpora]
    bos_id = markers[sizes.index(max(sizes))].bos_id
    eos_ids = [own.eos_id if source.eos_id is None else source.eos_id for source, own in zip(sources, markers)]
    origin = describe_saved(parent) if parent else imported
    inherited = _usage_of(origin, tokenizer, corpora) if origin else None
    usage = trained_usage(tokenizer, job["training.seq_len"], bos_id, eos_ids, inherited)
    return usage.applied_to(tokenizer), asdict(usage)


def _require_trained_reading(job: Job, tokenizer: Tokenizer, saved: Saved) -> Tokenizer:
    if reading := trained_reading(tokenizer, saved):
        return reading
    raise job.error(
        "model.tokenizer_path",
        f"has another normaliser or pre-tokenizer than {saved.path} was trained with. "
        "Name that run's copy, its folder tokenizer/.",
    )


def _usage_of(model: StoredModel, stand_in: Tokenizer, corpora: list[Corpus]) -> Usage:
    if model.saved and "usage" in model.saved.identity:  # It needs no files.
        return model.usage(stand_in)
    try:
        tokenizer = model.tokenizer_files()
    except UserError:  # Its own is gone.
        tokenizer = stand_in
    return model.usage(tokenizer, corpora)
