"""Whether a job's tokenizer agrees with its token files, and they with each other. And which token ends a document."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from oellm.config.job import Job
from oellm.data.store.corpus import Corpus
from oellm.data.store.indexed import bin_path
from oellm.data.store.markers import markers_of
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.errors import UserError

_TOKENIZER, _EOS = "model.tokenizer_path", "data.eos_id"
_USE_THE_MAKER = "Use the tokenizer that made the data"


@dataclass(frozen=True)
class Earlier:
    """What the checkpoint that a run goes on from was trained with."""

    eos_ids: Mapping[str, int | None] = field(default_factory=dict)  # By the digest of the corpus.
    is_lenient: bool = False  # For a run of the first release, which began under fewer checks.

    @classmethod
    def of(cls, identity: Mapping[str, Any], is_resumed: bool) -> Earlier:
        eos_ids = {source["digest"]: source["eos_id"] for source in identity["sources"].values()}
        began_unchecked = "usage" not in identity or identity["usage"]["began_unchecked"]
        return cls(eos_ids, is_lenient=is_resumed and began_unchecked)

    @classmethod
    def of_replay(cls, allocation: Mapping[str, Any], tokenizer: Tokenizer) -> Earlier:
        """The first release ended every document that no manifest described with the tokenizer's EOS."""
        is_of_first_release = "meaning_digest" not in allocation["tokenizer"]
        digests = [source["digest"] for source in allocation["data"].values() if is_of_first_release]
        return cls(dict.fromkeys(digests, tokenizer.eos_id), is_lenient=True)


FRESH = Earlier()


def settle_sources(
    job: Job, corpora: Sequence[Corpus], tokenizer: Tokenizer, vocab_size: int, earlier: Earlier = FRESH
) -> list[int | None]:
    """The EOS of each source. Documents that lack one get the one that the run's other documents have."""
    for corpus in corpora:
        _check_tokenizer(job, corpus, tokenizer, vocab_size, earlier)
    own = [earlier.eos_ids.get(corpus.digest) for corpus in corpora]
    own = [markers_of(corpus, tokenizer).eos_id if eos_id is None else eos_id for corpus, eos_id in zip(corpora, own)]
    in_use = [eos_id for eos_id in (*own, *earlier.eos_ids.values()) if eos_id is not None]
    usual = in_use[0] if in_use and tokenizer.eos_id not in in_use else tokenizer.eos_id
    return [
        _eos_id_of(job, corpus, usual if eos_id is None else eos_id, tokenizer, vocab_size)
        for corpus, eos_id in zip(corpora, own)
    ]


def settle_validation(
    job: Job,
    corpus: Corpus,
    training: Sequence[tuple[Corpus, int | None]],
    tokenizer: Tokenizer,
    vocab_size: int,
    earlier: Earlier = FRESH,
) -> int | None:
    """The EOS of a validation set, whose documents must begin and end as some source's do."""
    _check_tokenizer(job, corpus, tokenizer, vocab_size, earlier)
    own, trained = markers_of(corpus, tokenizer), [markers_of(source, tokenizer) for source, _ in training]
    eos_ids = [eos_id for _, eos_id in training]
    problem = None
    if own.bos_id not in [markers.bos_id for markers in trained]:
        bos = None if trained[0].bos_id is None else tokenizer.token_of(trained[0].bos_id)
        problem = f"begin with {_name('BOS', own.bos_id)}, and the training data with {_name('BOS', trained[0].bos_id)}"
        flag = "--no-bos" if bos is None else f"--bos-token '{bos}'"
    elif own.eos_id not in (None, *eos_ids, *(markers.eos_id for markers in trained)) and eos_ids[0] is not None:
        problem = f"end in {_name('EOS', own.eos_id)}, and the training data in {_name('EOS', eos_ids[0])}"
        flag = f"--eos-id {eos_ids[0]}"
    if problem:
        message = f"The validation documents in {corpus.files[0].prefix.parent} {problem}."
        if not earlier.is_lenient:
            raise UserError(f"{message} Tokenize them again with {flag}.")
        job.warnings.append(message)
    return _eos_id_of(job, corpus, own.eos_id if own.eos_id in eos_ids else eos_ids[0], tokenizer, vocab_size)


def _check_tokenizer(job: Job, corpus: Corpus, tokenizer: Tokenizer, vocab_size: int, earlier: Earlier) -> None:
    def refuse(problem: str) -> None:
        if not earlier.is_lenient:
            raise job.error(_TOKENIZER, problem)
        job.warn(_TOKENIZER, problem)

    for folder, manifest in corpus.manifests.items():
        if not (used := manifest["tokenizer"]):
            continue
        other = f"is not the tokenizer that made {folder}, which was {used['name']}"
        if not tokenizer.has_vocabulary_of(used):
            raise job.error(_TOKENIZER, f"{other}. Use that one, or tokenize again.")
        if not tokenizer.with_rules_of(used):
            refuse(f"{other}: it has another normaliser or pre-tokenizer. Use that one, or tokenize again.")
    file = max(corpus.files, key=lambda file: file.highest_id)
    holds = f"{bin_path(file.prefix)} holds the token id {file.highest_id}"
    if file.highest_id >= vocab_size:
        key = "model.vocab_size" if job.wrote("model.vocab_size") else _TOKENIZER
        remedy = "Raise model.vocab_size" if file.highest_id < tokenizer.vocab_size else _USE_THE_MAKER
        raise job.error(key, f"gives a vocabulary of {vocab_size}, but {holds}. {remedy}.")
    if file.highest_id >= tokenizer.vocab_size:
        refuse(f"has {tokenizer.vocab_size} ids, but {holds}. {_USE_THE_MAKER}.")


def _eos_id_of(job: Job, corpus: Corpus, found: int | None, tokenizer: Tokenizer, vocab_size: int) -> int | None:
    """`found` is for a job and manifests that name none."""
    eos_id = job[_EOS]
    if eos_id is None:
        if job["data.mask_eot_loss"]:
            raise job.error("data.mask_eot_loss", "needs an EOS, and data.eos_id is None.")
        return None
    stored = {m["eos_id"]: folder for folder, m in corpus.manifests.items() if m["eos_id"] is not None}
    if eos_id == -1:
        eos_id = next(iter(stored), found)
    if eos_id is None:
        raise job.error(_EOS, f"must be set: the files of the tokenizer {tokenizer.name} name no EOS.")
    for other, folder in stored.items():
        if other != eos_id:
            raise job.error(_EOS, f"is {eos_id}, but the documents in {folder} end in {other}.")
    if eos_id >= vocab_size:
        raise job.error(_EOS, f"is {eos_id}, beyond the vocabulary of {vocab_size}.")
    return eos_id


def _name(role: str, token_id: int | None) -> str:
    return f"no {role}" if token_id is None else f"the {role} {token_id}"
