"""A job on made-up tokens, for measurements that need no corpus and no network."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from oellm.config.job import as_tables
from oellm.data.store.indexed import IndexedWriter, token_type
from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from oellm.files import write_text

DOCUMENTS = 4000
WEB_MEDIAN_LENGTH = 400


def settings(**sections: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted job keys of tables that are given by their names."""
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def write_job(folder: Path, values: Mapping[str, Any], median_length: int = WEB_MEDIAN_LENGTH) -> Path:
    """Write token files, a tokenizer and a job file with `values`, and return that file.

    The ids follow Zipf's law over `model.vocab_size`, so the loss falls. The documents' lengths are log-normal.
    """
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    vocab_size = values["model.vocab_size"]
    lengths = generator.lognormal(np.log(median_length), 1.1, DOCUMENTS).astype(np.int64) + 1
    ids = (vocab_size ** generator.random(lengths.sum())).astype(token_type(vocab_size))
    writer = IndexedWriter(folder / "tokens", token_type(vocab_size))
    writer.add(ids, lengths)
    writer.finish()
    tokenizer = write_byte_tokenizer(folder / "tokenizer", vocab_size)
    paths = {"model.tokenizer_path": str(tokenizer), "data.data_prefix": str(folder / "tokens")}
    write_text(folder / "job.toml", tomli_w.dumps(as_tables({**values, **paths})))
    return folder / "job.toml"
