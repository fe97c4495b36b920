"""Split a source in two. Its documents lie in a fixed random order, so the last of them are a fair sample."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oellm.data import best_fit
from oellm.data.cache import Arrays, cached_arrays, open_array
from oellm.data.dataset import Source
from oellm.data.documents import with_block_tokens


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
    index = _part(source, slice(None, -count))
    plan = best_fit.cached_plan(source.corpus.cache, index, source.row_tokens) if source.plan else None
    return Rest(**{**vars(source), "index": index, "plan": plan}, held_out=count)


def _part(source: Source, part: slice) -> Path:
    def build() -> Arrays:
        names = ("start", "length", "lacks_eos")
        return with_block_tokens({name: open_array(source.index, name)[part] for name in names})

    return cached_arrays(source.corpus.cache, "documents", [source.index.name, part.start, part.stop], build)
