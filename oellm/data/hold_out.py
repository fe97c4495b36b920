"""Split a source in two. Its documents lie in a fixed random order, so the last of them are a fair sample."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from oellm.data import best_fit
from oellm.data.cache import Arrays, cached_arrays, open_array
from oellm.data.dataset import Source
from oellm.data.documents import BLOCK_DOCUMENTS


@dataclass(frozen=True)
class Rest(Source):
    held_out: int = 0

    def summary(self) -> dict[str, Any]:
        whole = super().summary()
        return {**whole, "skipped_documents": whole["skipped_documents"] - self.held_out, "held_out": self.held_out}


def count_documents(source: Source) -> int:
    return len(open_array(source.index, "length"))


def last_documents(source: Source, count: int) -> Source:
    return replace(source, index=_part(source, slice(-count, None)), plan=None)


def without_last_documents(source: Source, count: int) -> Rest:
    index, plan = _part(source, slice(None, -count)), None
    if source.plan:
        key, lengths = [index.name, source.row_tokens], open_array(index, "length")
        plan = cached_arrays(source.corpus.cache, "best-fit", key, lambda: best_fit.plan(lengths, source.row_tokens))
    return Rest(**{**vars(source), "index": index, "plan": plan}, held_out=count)


def _part(source: Source, part: slice) -> Path:
    def build() -> Arrays:
        columns = {name: open_array(source.index, name)[part] for name in ("start", "length", "lacks_eos")}
        firsts = np.arange(0, len(columns["length"]), BLOCK_DOCUMENTS)
        return {**columns, "block_tokens": np.add.reduceat(columns["length"], firsts, dtype=np.int64)}

    return cached_arrays(source.corpus.cache, "documents", [source.index.name, part.start, part.stop], build)
