"""Synthetic token files, and jobs that read them."""

import numpy as np

from oellm.data.store.indexed import IndexedWriter
from oellm.data.store.manifest import chunk_name
from oellm.data.tokenizer.byte_tokenizer import EOS_ID, write_byte_tokenizer
from tests.support.jobs import write_job

SEQ_LEN = 2048


def web_lengths(count, seed=0):
    """Log-normal, with a median of 400 tokens and a mean of 730. 7% are longer than a sequence of 2,048."""
    return np.clip(np.random.default_rng(seed).lognormal(6.0, 1.1, count), 2, 200_000).astype(np.int32)


def write_tokens(folder, lengths, chunks):
    folder.mkdir()
    noise = np.random.default_rng(0).integers(0, EOS_ID, 1 << 20, np.uint16)
    for number, own in enumerate(np.array_split(lengths, chunks)):
        tokens = np.resize(noise, own.sum())
        tokens[np.cumsum(own) - 1] = EOS_ID
        writer = IndexedWriter(folder / chunk_name(number), "uint16")
        writer.add(tokens, own)
        writer.finish()
    return folder


def job_for(tokens, packing, sequences=32):
    settings = {
        "job.dump_folder": tokens.with_name("run"),
        "model.tokenizer_path": write_byte_tokenizer(tokens.with_name("tokenizer")),
        "data.chunks_dir": tokens,
        "data.packing": packing,
        "training.seq_len": SEQ_LEN,
        "training.local_batch_size": sequences,
    }
    return write_job(tokens.with_name(f"{tokens.name}-{packing}.toml"), settings)
