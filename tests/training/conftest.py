import json

import pytest

from tests.support.jobs import TINY, losses, write_job
from tests.support.ranks import train


@pytest.fixture(scope="session")
def one_process(tmp_path_factory, byte_tokenizer, tokens):
    """The folder of an unbroken run on one rank, trained once for each set of settings. Do not change it."""
    runs = {}

    def run(settings=None):
        key = json.dumps(settings or {}, sort_keys=True, default=str)
        if key not in runs:
            folder = tmp_path_factory.mktemp("one-process")
            paths = {"job.dump_folder": folder / "run", "model.tokenizer_path": byte_tokenizer}
            job = write_job(folder / "job.toml", {**TINY, **paths, "data.chunks_dir": tokens, **(settings or {})})
            runs[key] = train(job)
            assert len(set(losses(runs[key]))) > 1
        return runs[key]

    return run
