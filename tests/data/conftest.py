import pytest

from tests.support.commands import oellm
from tests.support.corpora import dataset_of


@pytest.fixture(autouse=True)
def own_user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OELLM_CACHE_DIR", str(tmp_path / "user-cache"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets-cache"))


@pytest.fixture
def tokenize(tmp_path, byte_tokenizer):
    """Runs the command, by default with the byte tokenizer and into `tmp_path / "out"`."""

    def call(*arguments, output="out", tokenizer=byte_tokenizer, **options):
        result = oellm("tokenize", *arguments, "--tokenizer", tokenizer, "--output", tmp_path / output, **options)
        assert "Traceback" not in result.stderr
        return result

    return call


@pytest.fixture
def dataset(tmp_path, byte_tokenizer):
    """Opens the dataset of the given `[data]` keys."""

    def open_it(seq_len=16, vocab_size=2**31, tokenizer=byte_tokenizer, **data):
        settings = {"training.seq_len": seq_len, **{f"data.{key}": value for key, value in data.items()}}
        return dataset_of(tmp_path, tokenizer, settings, vocab_size)

    return open_it
