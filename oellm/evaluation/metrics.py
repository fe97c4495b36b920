"""Scores as JSON can hold them, and as people read them."""

from __future__ import annotations

import math
from typing import Any

UNITS = {
    "accuracy": "share of the items",
    "accuracy_norm": "share of the items, by likelihood per character",
    "perplexity": "per last word",
    "word_perplexity": "per word",
    "byte_perplexity": "per UTF-8 byte",
    "bits_per_byte": "bits per UTF-8 byte",
}


def exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def with_error(scores: dict[str, Any], name: str) -> str:
    value, error = scores[name], scores.get(f"{name}_stderr")
    return "not finite" if value is None else f"{value:.6g}" + ("" if error is None else f" ± {error:.2g}")
