"""A job on made-up tokens, for measurements that need no corpus and no network."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oellm.config.key import show
from oellm.data.store.indexed import IndexedWriter, token_type
from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from oellm.files import write_text

DOCUMENTS, MEDIAN_LENGTH = 4000, 400


def settings(**sections: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def write_job(folder: Path, values: Mapping[str, Any]) -> Path:
    """Ids follow Zipf's law over `model.vocab_size`, so the loss falls. Lengths are web-like."""
    folder.mkdir(parents=True)
    generator, vocab_size = np.random.default_rng(0), values["model.vocab_size"]
    lengths = generator.lognormal(np.log(MEDIAN_LENGTH), 1.1, DOCUMENTS).astype(np.int64) + 1
    ids = (vocab_size ** generator.random(lengths.sum())).astype(token_type(vocab_size))
    writer = IndexedWriter(folder / "tokens", token_type(vocab_size))
    writer.add(ids, lengths)
    writer.finish()
    tokenizer = write_byte_tokenizer(folder / "tokenizer", vocab_size)
    paths = {"model.tokenizer_path": tokenizer, "data.data_prefix": folder / "tokens"}
    write_text(folder / "job.toml", "".join(f"{key} = {show(value)}\n" for key, value in {**values, **paths}.items()))
    return folder / "job.toml"
