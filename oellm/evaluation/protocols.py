"""From a benchmark's text to requests, and from their likelihoods to scores, as lm-evaluation-harness 0.4 does it."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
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
    *((f" @{re.escape(mark)}@ ", mark) for mark in "-,."),
    *((f" {re.escape(mark)} ", f"{mark} ") for mark in ":;.!?,"),
    *((rf"\{a}\s*([^\{b}]*?)\s*\{b}", rf"{a}\1{b}") for a, b in zip("([{\"'", ")]}\"'")),
    *((" ".join("=" * count), "=" * count) for count in (4, 3, 2)),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
)


class Prompts:
    """Text as a model is asked about it: after a BOS, if it was trained with one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._leading = np.array(tokenizer.leading_ids, np.int64)

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer, (self._tokenizer.eos_id, *self._tokenizer.leading_ids))

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """As in training, the spelling of a special token is plain text."""
        encoded = self._encoder.encode(texts)
        return [self._known(np.concatenate([self._leading, ids.astype(np.int64)])) for ids in encoded]

    def encode_typed(self, prompt: str) -> np.ndarray:
        """Here it is that token, so that a prompt can have the form of a chat."""
        ids = np.array(encode_with_special_tokens(self._tokenizer, prompt), np.int64)
        if not np.array_equal(ids[: len(self._leading)], self._leading):
            ids = np.concatenate([self._leading, ids])
        return self._known(ids) if len(ids) else self.opening()

    def opening(self) -> np.ndarray:
        """What a first token is predicted from."""
        for token_id in (self._tokenizer.bos_id, self._tokenizer.eos_id):
            if token_id is not None and token_id < self._vocab_size:
                return np.array([token_id], np.int64)
        raise UserError(
            f"{self._tokenizer.name} has no BOS or EOS to begin a text with. Name one in tokenizer_config.json."
        )

    def _known(self, ids: np.ndarray) -> np.ndarray:
        if (highest := int(ids.max(initial=0))) >= self._vocab_size:
            raise UserError(
                f'{self._tokenizer.name} gives "{self._tokenizer.token_of(highest)}" the id {highest}, beyond the '
                f"model's {self._vocab_size} ids. Leave that token out of the text."
            )
        return ids


class Benchmark:
    """`requests` go to a `Scorer`, and its answers to `scores`."""

    def __init__(self, task: Task, prompts: Prompts, seq_len: int) -> None:
        self.task, self._items, self._prompts, self._seq_len = task, task.items(), prompts, seq_len
        if task.protocol == WIKITEXT:
            pages = prompts.encode([_detokenized(page) for page in self._items])
            by_item = [self._windows(tokens) for tokens in pages]
        elif task.protocol == LAMBADA:
            parts = (text.rpartition(" ") for text in self._items)
            by_item = self._continuations([(context, [word]) for context, _, word in parts])
        else:
            by_item = self._continuations([(item.context, item.choices) for item in self._items])
        self.requests = [request for requests in by_item for request in requests]
        self._edges = np.cumsum([len(requests) for requests in by_item])[:-1]

    def _windows(self, tokens: np.ndarray) -> list[Request]:
        """Each token is scored once. The last window reaches back, so that it has a whole context."""
        tokens, width = np.concatenate([self._prompts.opening(), tokens]), self._seq_len
        ends = [(first, min(first + width, len(tokens))) for first in range(1, len(tokens), width)]
        return [Request(tokens[max(0, end - width - 1) : end], end - first) for first, end in ends]

    def _continuations(self, items: list[tuple[str, list[str]]]) -> list[list[Request]]:
        """Context and ending are encoded as one text, and cut where the context alone, without its spaces, ends."""
        contexts = self._prompts.encode([context.rstrip() for context, _ in items])
        wholes = iter(self._prompts.encode([f"{context} {end}" for context, endings in items for end in endings]))
        by_item: list[list[Request]] = []
        for number, ((text, endings), context) in enumerate(zip(items, contexts), 1):
            by_item.append([])
            for ending in (next(wholes)[len(context) :] for _ in endings):
                if not 0 < len(ending) <= self._seq_len:
                    raise UserError(
                        f"{self.task.path}, item {number}: an ending has {len(ending)} tokens, and must have 1 to "
                        f"{self._seq_len}, the sequence length."
                    )
                tokens = np.concatenate([context if text else self._prompts.opening(), ending])
                by_item[-1].append(Request(tokens[-self._seq_len - 1 :], len(ending)))
        return by_item

    def by_item(self, answers: np.ndarray) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = []
        for item, own in zip(self._items, np.split(answers, self._edges)):
            if self.task.protocol == WIKITEXT:  # Words and bytes are those of the stored text.
                sizes = {"words": len(re.split(r"\s+", item)), "bytes": len(item.encode())}
                results.append({"log_likelihood": float(own[:, 0].sum()), **sizes})
            elif self.task.protocol == LAMBADA:
                results.append({"log_likelihood": float(own[0, 0]), "correct": bool(own[0, 1])})
            else:
                with np.errstate(divide="ignore"):
                    by_character = own[:, 0] / [len(choice) for choice in item.choices]
                verdicts = {"correct": own[:, 0], "correct_norm": by_character}
                verdict = {name: int(values.argmax()) == item.answer for name, values in verdicts.items()}
                results.append({"log_likelihoods": own[:, 0].tolist(), **verdict})
        return results

    def scores(self, answers: np.ndarray) -> dict[str, Any]:
        """Each score has its standard error over the items, where there are two or more."""
        results = self.by_item(answers)

        def mean(name: str, per: str | None = None) -> tuple[float, float]:
            values, sizes = (np.array([result[key] if key else 1 for result in results], float) for key in (name, per))
            ratio = values.sum() / sizes.sum()
            spread = (values - ratio * sizes).std(ddof=1) if len(values) > 1 else math.nan
            return float(ratio), float(spread * math.sqrt(len(values)) / sizes.sum())

        def perplexity(per: str | None = None) -> tuple[float, float]:
            likelihood, error = mean("log_likelihood", per)
            return exp(-likelihood), exp(-likelihood) * error

        if self.task.protocol == MULTIPLE_CHOICE:
            found = {"accuracy": mean("correct"), "accuracy_norm": mean("correct_norm")}
        elif self.task.protocol == LAMBADA:
            found = {"accuracy": mean("correct"), "perplexity": perplexity()}
        else:
            nats, error = mean("log_likelihood", "bytes")
            found = {"word_perplexity": perplexity("words"), "byte_perplexity": perplexity("bytes")}
            found["bits_per_byte"] = -nats / math.log(2), error / math.log(2)
        if not np.isfinite(answers).all():  # Such a model chooses nothing.
            found = dict.fromkeys(found, (math.nan, math.nan))
        flat = {key: value for name, pair in found.items() for key, value in zip((name, f"{name}_stderr"), pair)}
        return {**{name: finite(value) for name, value in flat.items()}, "items": len(results)}


def _detokenized(page: str) -> str:
    for pattern, replacement in _DETOKENIZING:
        page = re.sub(pattern, replacement, page)
    return page
