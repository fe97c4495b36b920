"""Score a validation set. Every metric comes from sums over tokens, so neither batch size nor ranks change it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from oellm.data.loading.loader import Batch
from oellm.data.tokenizer.text_bytes import NOTHING, TextBytes
from oellm.evaluation.metrics import exp, finite
from oellm.evaluation.scorer import Scorer
from oellm.evaluation.validation_set import ValidationSequences

# Spearman's correlation and the AUC need the tokens ordered by confidence, and an order cannot be summed over
# batches. So tokens are counted in bins of their confidence's log-odds, and those in one bin count as tied.
BINS = 1 << 16
MAX_LOG_ODDS = 16.0


class _Sums(NamedTuple):
    """Sums over the scored tokens. A token's confidence is the probability of the model's likeliest token."""

    loss: float
    text_loss: float  # Without the special tokens, which have no bytes.
    text_bytes: float
    confidence: float
    confidence_squared: float
    confidence_if_correct: float


def validate(sequences: ValidationSequences, batch_size: int, scorer: Scorer, text_bytes: TextBytes) -> dict[str, Any]:
    """Return the metrics of a validation set. One that is undefined is None. All ranks must call this together."""
    sums = np.zeros(len(_Sums._fields))
    counts = np.zeros((2, BINS))  # Of the incorrect and of the correct tokens.
    for number in scorer.own_share(math.ceil(sequences.count / batch_size)):
        first = sequences.count if number is None else number * batch_size
        batch = sequences.read(first, batch_size)
        is_scored = batch.labels >= 0
        is_text = text_bytes.is_text[batch.labels[is_scored]]
        byte_counts = _label_bytes(batch, sequences.read_before(first, batch_size, text_bytes.CONTEXT), text_bytes)
        loss, is_correct, confidence = scorer.forward(*batch)[is_scored].astype(np.float64).T
        sums += _Sums(
            loss=loss.sum(),
            text_loss=loss[is_text].sum(),
            text_bytes=byte_counts[is_scored].sum(),
            confidence=confidence.sum(),
            confidence_squared=(confidence**2).sum(),
            confidence_if_correct=(confidence * is_correct).sum(),
        )
        counts += _count_in_bins(confidence, is_correct > 0)

    total = scorer.total(np.concatenate([sums, counts.ravel()]))  # One collective for both.
    incorrect_by_bin, correct_by_bin = total[len(sums) :].reshape(2, BINS)
    with np.errstate(all="ignore"):
        return _metrics(_Sums(*total[: len(sums)]), correct_by_bin, incorrect_by_bin)


def _label_bytes(batch: Batch, before: np.ndarray, text_bytes: TextBytes) -> np.ndarray:
    """Return the UTF-8 bytes of each label, which may depend on the tokens before it."""
    last_labels = np.maximum(batch.labels[:, -1:], NOTHING)
    return text_bytes.count(np.concatenate([before, batch.inputs, last_labels], axis=1))[:, 1:]


def _count_in_bins(confidence: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        log_odds = np.log(confidence / (1 - confidence).clip(min=0))
    log_odds = np.nan_to_num(log_odds).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    bins = ((log_odds / MAX_LOG_ODDS + 1) / 2 * (BINS - 1)).astype(np.int64)
    return np.bincount(bins + BINS * is_correct, minlength=2 * BINS).reshape(2, BINS)


def _metrics(sums: _Sums, correct_by_bin: np.ndarray, incorrect_by_bin: np.ndarray) -> dict[str, Any]:
    tokens = correct_by_bin.sum() + incorrect_by_bin.sum()
    confidence = _confidence_metrics(sums, correct_by_bin, incorrect_by_bin)
    return {
        "loss": finite(sums.loss / tokens),
        "perplexity": finite(exp(sums.loss / tokens)),
        "bits_per_byte": finite(sums.text_loss / sums.text_bytes / math.log(2)),
        "accuracy": finite(correct_by_bin.sum() / tokens),
        "tokens": int(tokens),
        "confidence": {name: finite(value) for name, value in confidence.items()},
    }


def _confidence_metrics(sums: _Sums, correct_by_bin: np.ndarray, incorrect_by_bin: np.ndarray) -> dict[str, float]:
    correct = correct_by_bin.sum()
    incorrect = incorrect_by_bin.sum()
    tokens = correct + incorrect
    accuracy = correct / tokens
    std_of_correctness = np.sqrt(accuracy * (1 - accuracy))

    mean = sums.confidence / tokens
    std = np.sqrt(max(sums.confidence_squared / tokens - mean**2, 0))
    mean_correct = sums.confidence_if_correct / correct
    mean_incorrect = (sums.confidence - sums.confidence_if_correct) / incorrect if incorrect else math.nan

    # A token's place in the order of confidence, less the mean place. Tied tokens share the middle of their places.
    by_bin = correct_by_bin + incorrect_by_bin
    places = by_bin.cumsum() - by_bin / 2 - tokens / 2
    std_of_places = np.sqrt(places**2 @ by_bin / tokens)
    place_gap = places @ correct_by_bin / correct - places @ incorrect_by_bin / incorrect

    # Correctness is 0 or 1, so each correlation with it is point-biserial: a gap between two means, scaled.
    return {
        "mean": mean,
        "std": std * np.sqrt(tokens / (tokens - 1)),
        "mean_correct": mean_correct,
        "mean_incorrect": mean_incorrect,
        "separation": mean_correct - mean_incorrect,
        "accuracy_correlation_pearson": (mean_correct - mean_incorrect) * std_of_correctness / std,
        "accuracy_spearman": place_gap * std_of_correctness / std_of_places,
        "accuracy_auc": place_gap / tokens + 0.5,
    }
