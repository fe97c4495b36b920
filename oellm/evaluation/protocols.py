"""From a benchmark's text to requests, and from their likelihoods to scores, as lm-evaluation-harness 0.4 does it."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oellm.data.text.codec import Encoder, encode_with_special_tokens
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.errors import UserError
from oellm.evaluation.metrics import exp, finite
from oellm.evaluation.scorer import Request
from oellm.evaluation.tasks import LAMBADA, MULTIPLE_CHOICE, WIKITEXT, Task

# WikiText is stored with spaces around its punctuation. These undo that, and their order matters.
_DETOKENIZING = (
    ("s '", "s'"),
    *((f" @{re.escape(mark)}@ ", mark) for mark in "-,."),  # Inside numbers and words: 1 @,@ 000.
    *((f" {re.escape(mark)} ", f"{mark} ") for mark in ":;.!?,"),
    (r"\(\s*([^)]*?)\s*\)", r"(\1)"),
    (r"\[\s*([^]]*?)\s*\]", r"[\1]"),
    (r"\{\s*([^}]*?)\s*\}", r"{\1}"),
    (r'"\s*([^"]*?)\s*"', r'"\1"'),
    (r"'\s*([^']*?)\s*'", r"'\1'"),
    ("= = = =", "===="),
    ("= = =", "==="),
    ("= =", "=="),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
)


class Prompts:
    """Encodes the texts that a model is asked about: after a BOS, if it was trained with one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._leading = np.array(tokenizer.leading_ids, np.int64)

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer, (self._tokenizer.eos_id, *self._tokenizer.leading_ids))

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encode as training does, where the spelling of a special token is plain text."""
        encoded = self._encoder.encode(texts)
        return [self._known(np.concatenate([self._leading, ids.astype(np.int64)])) for ids in encoded]

    def encode_typed(self, prompt: str) -> np.ndarray:
        """Encode a user's prompt. The spelling of a special token is that token, so a prompt can be a chat."""
        ids = np.array(encode_with_special_tokens(self._tokenizer, prompt), np.int64)
        if not np.array_equal(ids[: len(self._leading)], self._leading):
            ids = np.concatenate([self._leading, ids])
        if not len(ids):
            return self.opening()
        return self._known(ids)

    def opening(self) -> np.ndarray:
        """Return the one token that a text's first token is predicted from."""
        for token_id in (self._tokenizer.bos_id, self._tokenizer.eos_id):
            if token_id is not None and token_id < self._vocab_size:
                return np.array([token_id], np.int64)
        raise UserError(
            f"{self._tokenizer.name} has no BOS or EOS to begin a text with. Name one in tokenizer_config.json."
        )

    def _known(self, ids: np.ndarray) -> np.ndarray:
        highest = int(ids.max(initial=0))
        if highest >= self._vocab_size:
            raise UserError(
                f'{self._tokenizer.name} gives "{self._tokenizer.token_of(highest)}" the id {highest}, beyond the '
                f"model's {self._vocab_size} ids. Leave that token out of the text."
            )
        return ids


@dataclass(frozen=True)
class _Estimate:
    """A score with its standard error over the items, which is NaN for a single item."""

    value: float
    stderr: float

    def perplexity(self) -> _Estimate:
        """Convert a mean log-likelihood. The error follows by the delta method."""
        perplexity = exp(-self.value)
        return _Estimate(perplexity, perplexity * self.stderr)

    def bits(self) -> _Estimate:
        """Convert a mean log-likelihood."""
        return _Estimate(-self.value / math.log(2), self.stderr / math.log(2))


class Benchmark:
    """A task, tokenized for one model. Give `requests` to `Scorer.likelihoods`, and its answers to `scores`."""

    def __init__(self, task: Task, prompts: Prompts, seq_len: int) -> None:
        self.task = task
        self._items = task.items()
        self._prompts = prompts
        self._seq_len = seq_len
        by_item = self._requests_by_item()
        self.requests = [request for requests in by_item for request in requests]
        self._item_edges = np.cumsum([len(requests) for requests in by_item])[:-1]

    def _requests_by_item(self) -> list[list[Request]]:
        if self.task.protocol == WIKITEXT:
            pages = self._prompts.encode([_detokenized(page) for page in self._items])
            return [self._windows(page) for page in pages]
        if self.task.protocol == LAMBADA:
            parts = [text.rpartition(" ") for text in self._items]
            return self._continuations([(context, [word]) for context, _, word in parts])
        return self._continuations([(item.context, item.choices) for item in self._items])

    def _windows(self, page: np.ndarray) -> list[Request]:
        """Score each token once. The last window reaches back, so that it has a whole context."""
        tokens = np.concatenate([self._prompts.opening(), page])
        requests = []
        for first_scored in range(1, len(tokens), self._seq_len):
            end = min(first_scored + self._seq_len, len(tokens))
            begin = max(0, end - self._seq_len - 1)
            requests.append(Request(tokens[begin:end], end - first_scored))
        return requests

    def _continuations(self, items: list[tuple[str, list[str]]]) -> list[list[Request]]:
        """Encode a context and an ending as one text, and cut it where the context alone, without its spaces, ends."""
        contexts = self._prompts.encode([context.rstrip() for context, _ in items])
        wholes = iter(self._prompts.encode([f"{context} {end}" for context, endings in items for end in endings]))
        by_item = []
        for number, ((context, endings), context_ids) in enumerate(zip(items, contexts), 1):
            before = context_ids if context else self._prompts.opening()
            requests = []
            for whole in itertools.islice(wholes, len(endings)):
                ending = whole[len(context_ids) :]
                if not 0 < len(ending) <= self._seq_len:
                    raise UserError(
                        f"{self.task.path}, item {number}: an ending has {len(ending)} tokens, and must have 1 to "
                        f"{self._seq_len}, the sequence length."
                    )
                tokens = np.concatenate([before, ending])
                requests.append(Request(tokens[-self._seq_len - 1 :], len(ending)))
            by_item.append(requests)
        return by_item

    def by_item(self, answers: np.ndarray) -> list[dict[str, Any]]:
        """Return each item's result, as `benchmarks run --items` writes it."""
        return [self._result(item, own) for item, own in zip(self._items, np.split(answers, self._item_edges))]

    def _result(self, item: Any, answers: np.ndarray) -> dict[str, Any]:
        log_likelihoods, is_greedy = answers.T
        if self.task.protocol == WIKITEXT:
            return {
                "log_likelihood": float(log_likelihoods.sum()),
                "words": len(re.split(r"\s+", item)),  # Words and bytes are those of the stored text.
                "bytes": len(item.encode()),
            }
        if self.task.protocol == LAMBADA:
            return {"log_likelihood": float(log_likelihoods[0]), "correct": bool(is_greedy[0])}
        with np.errstate(divide="ignore"):
            per_character = log_likelihoods / [len(choice) for choice in item.choices]
        return {
            "log_likelihoods": log_likelihoods.tolist(),
            "correct": int(log_likelihoods.argmax()) == item.answer,
            "correct_norm": int(per_character.argmax()) == item.answer,
        }

    def scores(self, answers: np.ndarray) -> dict[str, Any]:
        """Return the benchmark's scores, each with its `_stderr`."""
        results = self.by_item(answers)
        is_sound = np.isfinite(answers).all()  # A model whose likelihoods are not finite chooses nothing.
        scores: dict[str, Any] = {}
        for name, estimate in self._estimates(results).items():
            scores[name] = finite(estimate.value) if is_sound else None
            scores[f"{name}_stderr"] = finite(estimate.stderr) if is_sound else None
        return {**scores, "items": len(results)}

    def _estimates(self, results: list[dict[str, Any]]) -> dict[str, _Estimate]:
        if self.task.protocol == MULTIPLE_CHOICE:
            return {"accuracy": _mean(results, "correct"), "accuracy_norm": _mean(results, "correct_norm")}
        if self.task.protocol == LAMBADA:
            return {"accuracy": _mean(results, "correct"), "perplexity": _mean(results, "log_likelihood").perplexity()}
        per_word = _mean(results, "log_likelihood", per="words")
        per_byte = _mean(results, "log_likelihood", per="bytes")
        return {
            "word_perplexity": per_word.perplexity(),
            "byte_perplexity": per_byte.perplexity(),
            "bits_per_byte": per_byte.bits(),
        }


def _mean(results: list[dict[str, Any]], field: str, per: str | None = None) -> _Estimate:
    """Divide the sum of `field` by the sum of `per`, or else by the number of items."""
    values = np.array([result[field] for result in results], float)
    sizes = np.array([result[per] if per else 1 for result in results], float)
    ratio = float(values.sum() / sizes.sum())
    if len(values) == 1:
        return _Estimate(ratio, math.nan)
    spread = (values - ratio * sizes).std(ddof=1)
    return _Estimate(ratio, float(spread * math.sqrt(len(values)) / sizes.sum()))


def _detokenized(page: str) -> str:
    for pattern, replacement in _DETOKENIZING:
        page = re.sub(pattern, replacement, page)
    return page
