"""One pass over a validation set. Every figure comes from sums over tokens, so no split of the rows changes it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from oellm.data.loading.loader import Batch
from oellm.data.tokenizer.vocabulary import NOTHING, TextBytes
from oellm.evaluation.metrics import exp, finite
from oellm.evaluation.scorer import Scorer
from oellm.evaluation.validation_set import ValidationSequences

# Ranks cannot be summed, so tokens are counted in bins of their confidence's log-odds, and a bin counts as a tie.
BINS, LOG_ODDS_RANGE = 1 << 16, 16.0
_SUMS = 6


def validate(rows: ValidationSequences, batch_size: int, scorer: Scorer, text_bytes: TextBytes) -> dict[str, Any]:
    tally = np.zeros(_SUMS + 2 * BINS)
    for number in scorer.own_share(math.ceil(rows.count / batch_size)):
        first = rows.count if number is None else number * batch_size
        batch = rows.read(first, batch_size)
        is_scored = batch.labels >= 0
        byte_counts = _label_bytes(batch, rows.read_before(first, batch_size, text_bytes.CONTEXT), text_bytes)
        scores = scorer.forward(*batch)[is_scored].astype(np.float64)
        tally += _tally(scores, text_bytes.is_text[batch.labels[is_scored]], byte_counts[is_scored])
    with np.errstate(all="ignore"):
        return _figures(scorer.total(tally))


def _label_bytes(batch: Batch, before: np.ndarray, text_bytes: TextBytes) -> np.ndarray:
    last_labels = np.maximum(batch.labels[:, -1:], NOTHING)
    return text_bytes.count(np.concatenate([before, batch.inputs, last_labels], axis=1))[:, 1:]


def _tally(scores: np.ndarray, is_text: np.ndarray, byte_counts: np.ndarray) -> np.ndarray:
    loss, is_right, confidence = scores.T
    sums = [loss, loss[is_text], byte_counts, confidence, confidence**2, confidence * is_right]
    with np.errstate(all="ignore"):
        log_odds = np.nan_to_num(np.log(confidence / (1 - confidence).clip(min=0))).clip(
            -LOG_ODDS_RANGE, LOG_ODDS_RANGE
        )
    bins = ((log_odds / LOG_ODDS_RANGE + 1) / 2 * (BINS - 1)).astype(np.int64)
    counts = np.bincount(bins + BINS * (is_right > 0), minlength=2 * BINS)
    return np.concatenate([[values.sum() for values in sums], counts])


def _figures(tally: np.ndarray) -> dict[str, Any]:
    """One that is undefined is None."""
    loss, text_loss, text_bytes, confidence, squares, confidence_if_right = tally[:_SUMS]
    wrong_by_bin, right_by_bin = tally[_SUMS:].reshape(2, BINS)
    by_bin, right, wrong = wrong_by_bin + right_by_bin, right_by_bin.sum(), wrong_by_bin.sum()
    tokens = right + wrong
    accuracy, mean = right / tokens, confidence / tokens
    spread, spread_of_right = np.sqrt(max(squares / tokens - mean**2, 0)), np.sqrt(accuracy * (1 - accuracy))
    if_right = confidence_if_right / right
    if_wrong = (confidence - confidence_if_right) / wrong if wrong else math.nan
    centred_ranks = by_bin.cumsum() - by_bin / 2 - tokens / 2
    rank_gap = centred_ranks @ right_by_bin / right - centred_ranks @ wrong_by_bin / wrong
    confidences = {
        "mean": mean,
        "std": spread * np.sqrt(tokens / (tokens - 1)),
        "mean_correct": if_right,
        "mean_incorrect": if_wrong,
        "separation": if_right - if_wrong,
        "accuracy_correlation_pearson": (if_right - if_wrong) * spread_of_right / spread,
        "accuracy_spearman": rank_gap * spread_of_right / np.sqrt(centred_ranks**2 @ by_bin / tokens),
        "accuracy_auc": rank_gap / tokens + 0.5,
    }
    return {
        "loss": finite(loss / tokens),
        "perplexity": finite(exp(loss / tokens)),
        "bits_per_byte": finite(text_loss / text_bytes / math.log(2)),
        "accuracy": finite(accuracy),
        "tokens": int(tokens),
        "confidence": {name: finite(value) for name, value in confidences.items()},
    }
