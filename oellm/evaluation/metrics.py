"""The metrics of validation and benchmarks, as JSON can hold them and as people read them."""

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
    """Return infinity where `math.exp` would raise, as it does for the loss of a diverged model."""
    return math.inf if value > 700 else math.exp(value)


def finite(value: float) -> float | None:
    """JSON has no NaN and no infinity, so those become None."""
    return float(value) if math.isfinite(value) else None


def with_error(scores: dict[str, Any], name: str) -> str:
    """Format a score, with its standard error if it has one."""
    value = scores[name]
    error = scores.get(f"{name}_stderr")
    if value is None:
        return "not finite"
    if error is None:
        return f"{value:.6g}"
    return f"{value:.6g} ± {error:.2g}"
