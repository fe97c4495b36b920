"""A job's `[data]`, checked and indexed: everything that decides which tokens row i holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Union

from oellm.config.job import Job
from oellm.data.loading import best_fit
from oellm.data.loading.agreement import FRESH, Earlier, settle_sources
from oellm.data.loading.concat import Concatenation
from oellm.data.loading.documents import Documents, index_documents
from oellm.data.loading.mixing import Cursor, whole_weights
from oellm.data.loading.unread import Unread, UnreadFirst, packing_of
from oellm.data.store.corpus import Corpus, open_corpus
from oellm.data.store.mapping import MAX_MAPS
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.errors import UserError, suggestion

SOLE_SOURCE = "train"
Packing = Union[Concatenation, best_fit.BestFit, UnreadFirst]


@dataclass(frozen=True)
class Source:
    """Paths and numbers only, so that the launcher can hand it to every rank."""

    corpus: Corpus
    eos_id: int | None
    row_tokens: int
    seed: int
    index: Path
    plan: Path | None  # For best fit.
    held_out: int = 0  # Documents that the index leaves out for the sake of validation.
    unread: Unread | None = None  # What earlier runs left of it, which comes first.

    def documents(self, max_maps: int = MAX_MAPS) -> Documents:
        return Documents(self.corpus, self.index, self.eos_id, max_maps)

    def open(self, max_maps: int = MAX_MAPS) -> tuple[Documents, Packing]:
        epochs = packing_of(self.index, self.plan, self.row_tokens, self.seed)
        packing = UnreadFirst(self.unread, epochs, self.row_tokens, self.seed) if self.unread else epochs
        return self.documents(max_maps), packing

    def rows_before(self) -> int:
        """What earlier runs have read of it, in its own rows."""
        _, packing = self.open()
        if not isinstance(packing, UnreadFirst):
            return 0
        return max(0, round((packing.earlier_epochs + 1) * packing.rows_per_epoch) - packing.unread_rows)

    def summary(self) -> dict[str, Any]:
        documents, packing = self.open()
        stored = sum(file.documents for file in self.corpus.files)
        return {
            "files": len(self.corpus.files),
            "documents": len(documents.lengths),
            "skipped_documents": stored - len(documents.lengths) - self.held_out,
            "tokens": documents.tokens,
            "rows_per_epoch": packing.rows_per_epoch,
            "padding": max(0.0, 1 - documents.tokens / (packing.rows_per_epoch * self.row_tokens)),
            "digest": self.corpus.digest,
            **({"held_out": self.held_out} if self.held_out else {}),
        }


@dataclass(frozen=True)
class Dataset:
    sources: dict[str, Source]  # By their names in the job.
    mix: list[tuple[int, dict[str, int]]]  # From which step on each key has which share of the rows.
    seq_len: int
    mask_eot_loss: bool = False
    keys: dict[str, str] = field(default_factory=dict)  # Under which a cursor counts each source. Else its name.

    def key_of(self, name: str) -> str:
        return self.keys.get(name, name)

    def rows_given(self, cursor: Cursor) -> dict[str, int]:
        """By source, with what the run's ancestors read."""
        positions = cursor.phase.positions_at(cursor.rows)
        return {name: positions.get(self.key_of(name), 0) + each.rows_before() for name, each in self.sources.items()}

    def with_keys(self, keys: dict[str, str]) -> Dataset:
        """Rows are dealt in the order of the keys, so new names leave the batches as they are."""
        mix = [(step, dict(sorted((keys[name], share) for name, share in rows.items()))) for step, rows in self.mix]
        return replace(self, mix=mix, keys=keys)

    def mixed_by_tokens(self) -> Dataset:
        """A source whose rows have more padding needs more rows for its share of the tokens."""
        if not any(source.plan for source in self.sources.values()):
            return self
        facts = {self.key_of(name): source.summary() for name, source in self.sources.items()}
        rows_per_token = {key: Fraction(each["rows_per_epoch"], each["tokens"]) for key, each in facts.items()}
        mix = [
            (step, whole_weights({key: weight * rows_per_token[key] for key, weight in weights.items()}))
            for step, weights in self.mix
        ]
        return replace(self, mix=mix)


def source_paths(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    if settings["data.sources"]:
        return {entry["name"]: entry["path"] for entry in settings["data.sources"]}
    return {SOLE_SOURCE: settings["data.chunks_dir"] or settings["data.data_prefix"]}


def open_source(
    corpus: Corpus, seq_len: int, eos_id: int | None, packing: str = "concat", seed: int = 0, min_doc_len: int = 1
) -> Source:
    """Builds the index and the plan where the cache lacks them."""
    row_tokens = seq_len + 1  # The inputs, and one more for the last label.
    index = index_documents(corpus, eos_id, min_doc_len)
    if not len(Documents(corpus, index, eos_id).lengths):
        raise UserError(f"{corpus.files[0].prefix} has no document of data.min_doc_len = {min_doc_len} tokens.")
    plan = best_fit.cached_plan(corpus.cache, index, row_tokens) if packing == "best_fit" else None
    return Source(corpus, eos_id, row_tokens, seed, index, plan)


def open_dataset(job: Job, tokenizer: Tokenizer, vocab_size: int, earlier: Earlier = FRESH) -> Dataset:
    """All documents, with each weight taken for a share of the rows. Also makes the job's data paths absolute."""
    key, entries = _entries(job)
    _check_weights(job, entries)
    corpora = []
    for entry in entries:
        entry["path"][:] = [str(Path(path).expanduser().absolute()) for path in entry["path"]]
        try:
            corpora.append(open_corpus(entry["path"], job["data.cache_dir"]))
        except UserError as error:
            raise job.error(key, f"cannot be read: {error}") from None
    sources, eos_ids = {}, settle_sources(job, corpora, tokenizer, vocab_size, earlier)
    for entry, corpus, eos_id in zip(entries, corpora, eos_ids):
        sources[entry["name"]] = open_source(
            corpus, job["training.seq_len"], eos_id, job["data.packing"], job["data.seed"], job["data.min_doc_len"]
        )
    first = {
        entry["name"]: entry["weight"] if "weight" in entry else sources[entry["name"]].summary()["tokens"]
        for entry in entries
    }
    changes = [(change["step"], change["weights"]) for change in job["data.mix"]]
    mix = [(step, whole_weights(weights)) for step, weights in [(1, first), *changes]]
    return Dataset(sources, mix, job["training.seq_len"], job["data.mask_eot_loss"])


def _entries(job: Job) -> tuple[str, list[dict[str, Any]]]:
    keys = [key for key in ("data.chunks_dir", "data.data_prefix", "data.sources") if job[key]]
    if not keys:
        raise job.error("data.chunks_dir", "is not set. Set it to the --output of `oellm tokenize`.")
    if len(keys) > 1:
        raise job.error(keys[0], f"and {keys[1]} are both set. Keep one of them.")
    (key,) = keys
    entries = job[key] if key == "data.sources" else [{"name": SOLE_SOURCE, "path": job[key]}]
    for entry in entries:
        if not entry["path"]:
            raise job.error(key, f'entry "{entry["name"]}" has an empty path.')
    return key, entries


def _check_weights(job: Job, entries: list[dict[str, Any]]) -> None:
    names = [entry["name"] for entry in entries]
    if len(set(names)) < len(names):
        raise job.error("data.sources", f'has two sources named "{max(names, key=names.count)}".')
    weights = [entry["weight"] for entry in entries if "weight" in entry]
    if weights and (len(weights) < len(entries) or not any(weights)):
        raise job.error("data.sources", "needs a weight for every source, one of them above 0, or for none.")
    previous_step = 0
    for change in job["data.mix"]:
        step, by_name = change["step"], change["weights"]
        if step <= previous_step:
            raise job.error("data.mix", f"must be in order of step, and {step} follows {previous_step}.")
        for name in by_name.keys() - set(names):
            raise job.error("data.mix", f'names "{name}", which is not a source.{suggestion(name, names)}')
        if missing := [name for name in names if name not in by_name]:
            raise job.error("data.mix", f'gives "{missing[0]}" no weight at step {step}. 0 leaves it out.')
        if min(by_name.values()) < 0 or not any(by_name.values()):
            raise job.error("data.mix", f"needs weights of 0 or more at step {step}, one of them above 0.")
        if step > job["training.steps"]:
            job.warn("data.mix", f"changes at step {step}, after the last step.")
        previous_step = step
