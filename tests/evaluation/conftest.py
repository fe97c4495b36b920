import json
import random

import pytest

from tests.evaluation.support import tokenize
from tests.support.jobs import TINY, write_job
from tests.support.ranks import train


@pytest.fixture(scope="session")
def trained(tmp_path_factory, byte_tokenizer, tokens):
    """The folder of a run, trained once for each set of settings. Do not change it."""
    runs = {}

    def run(settings=None, ranks=1):
        key = json.dumps([settings or {}, ranks], sort_keys=True, default=str)
        if key not in runs:
            folder = tmp_path_factory.mktemp("trained")
            paths = {
                "job.dump_folder": folder / "run",
                "model.tokenizer_path": byte_tokenizer,
                "data.chunks_dir": tokens,
            }
            brief = {
                "training.steps": 4,
                "checkpoint.interval": 2,
                "training.local_batch_size": 6,
                "optimizer.lr": 0.02,
            }
            runs[key] = train(
                write_job(folder / "job.toml", {**TINY, **paths, **brief, **(settings or {})}), ranks=ranks
            )
        return runs[key]

    return run


@pytest.fixture(scope="session")
def unseen(tmp_path_factory, byte_tokenizer):
    """Seven texts that no run trains on, and their token files."""
    generator, words = random.Random(1), ["the", "model", "reads", "every", "tökén"]
    texts = [" ".join(generator.choices(words, k=length)) for length in (1, 12, 3, 9, 2, 5, 4)]
    return texts, tokenize(tmp_path_factory.mktemp("unseen"), texts, byte_tokenizer)
