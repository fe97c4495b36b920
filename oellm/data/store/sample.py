"""Sample data for a first run that downloads nothing: Python's own sources, which every machine has."""

from __future__ import annotations

import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oellm.data.store.indexed import IndexedWriter, token_type
from oellm.data.tokenizer.byte_tokenizer import EOS_ID, write_byte_tokenizer
from oellm.files import aside
from oellm.locks import locked


@dataclass(frozen=True)
class Sample:
    tokenizer: Path
    tokens: Path  # The prefix of a .bin and an .idx.


def paragraphs() -> Iterator[str]:
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        yield from filter(str.strip, source.read_text(encoding="utf-8", errors="replace").split("\n\n"))


def write_sample(folder: Path) -> Sample:
    """Write the sample once. Another Python has other sources, and a run must find the data that it began with."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.with_name(f".{folder.name}.lock")):
        if not folder.exists():
            draft = aside(folder)
            dtype = token_type(EOS_ID + 1)
            write_byte_tokenizer(draft / "tokenizer")
            documents = [np.append(np.frombuffer(text.encode(), np.uint8), EOS_ID) for text in paragraphs()]
            writer = IndexedWriter(draft / "tokens", dtype)
            writer.add(np.concatenate(documents).astype(dtype), np.array([len(each) for each in documents]))
            writer.finish()
            draft.rename(folder)
    return Sample(folder / "tokenizer", folder / "tokens")
