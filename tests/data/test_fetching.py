"""Tokenizers and models by name, from a hub on loopback: logins, time limits, and downloads that were cut short."""

import json
import shutil

import huggingface_hub
import pytest

from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.errors import UserError
from oellm.evaluation.prepare import prepare
from oellm.hub import download as hub_download
from oellm.weights.stored import find_model
from tests.cluster.in_process import in_process
from tests.support.commands import oellm, refusal
from tests.support.hub import TOKEN, serving_this_process
from tests.support.model_folders import write_llama
from tests.support.tokenizer_folders import put

NAME = "someone/model"


@pytest.fixture
def model(tmp_path, byte_tokenizer):
    """Its config.json names another EOS than its tokenizer's settings, as many a model's does."""
    return write_llama(shutil.copytree(byte_tokenizer, tmp_path / "model"), eos_token_id=2)


@pytest.fixture
def hub(tmp_path, monkeypatch, model):
    monkeypatch.setenv("OELLM_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with serving_this_process(monkeypatch, tmp_path / "home") as hub:
        hub.push(NAME, model)
        yield hub


def cached_files(tmp_path):
    return {path.name for path in tmp_path.glob("home/hub/*/snapshots/*/*")}


def test_what_is_whole_is_never_asked_for_again(hub, model, tmp_path):
    (model / "config.json").unlink()
    hub.push("someone/tokenizer", model)
    first = find_tokenizer("someone/tokenizer", download=True)
    assert cached_files(tmp_path) == {"tokenizer.json", "tokenizer_config.json"}
    stored = find_model(NAME)
    hub.requests.clear()
    assert find_tokenizer("someone/tokenizer", download=True) == first and find_model(NAME) == stored
    assert find_tokenizer(NAME, download=True).eos_id == 256
    assert hub.requests == []


def test_a_tokenizer_in_two_files_is_fetched_with_its_merges(hub, tmp_path):
    (folder := tmp_path / "two").mkdir()
    put(folder / "vocab.json", {"a": 0, "b": 1, "ab": 2})
    (folder / "merges.txt").write_text("a b\n")
    hub.push("someone/two", folder)
    with pytest.raises(UserError, match="run `oellm fetch someone/two`"):
        find_tokenizer("someone/two")
    in_process("fetch", "someone/two")
    assert find_tokenizer("someone/two").digest == find_tokenizer(str(folder)).digest


def by_file(files):
    for file in files:
        huggingface_hub.hf_hub_download(NAME, file)


def as_snapshot(files):
    huggingface_hub.snapshot_download(NAME, allow_patterns=files)


@pytest.mark.parametrize("download", [by_file, as_snapshot])
def test_half_a_download_is_refused_offline_and_completed_at_its_own_commit(hub, model, download):
    download(["tokenizer.json", "config.json", "model.safetensors"])
    with pytest.raises(UserError, match=r"not whole: it lacks tokenizer_config\.json"):
        find_tokenizer(NAME)
    with pytest.raises(UserError, match="not whole"):
        find_model(NAME, download=False).tokenizer()
    put(model / "tokenizer_config.json", {"eos_token": "a"})
    hub.push(NAME, model)
    assert find_model(NAME).tokenizer().eos_id == 256
    assert find_tokenizer(NAME).eos_id == 256


def test_our_own_download_that_breaks_off_does_not_count(hub):
    hub.broken_file = "tokenizer_config.json"
    with pytest.raises(UserError, match="HTTP 400"):
        find_tokenizer(NAME, download=True)
    with pytest.raises(UserError, match="nor in the Hugging Face cache"):
        find_tokenizer(NAME)
    hub.broken_file = None
    assert find_tokenizer(NAME, download=True).eos_id == 256


def test_a_silent_hub_is_given_up_and_an_earlier_download_still_serves(hub, monkeypatch, tmp_path):
    by_file(["tokenizer.json", "tokenizer_config.json"])
    hub.is_silent = True
    monkeypatch.setattr(hub_download, "ANSWER_SECONDS", 0.05)
    assert find_tokenizer(NAME, download=True).eos_id == 256
    for fetch in (
        lambda: find_tokenizer("someone/other", download=True),
        lambda: find_model(NAME),
        lambda: prepare("piqa", tmp_path),
    ):
        with pytest.raises(UserError, match=r"no answer within .* `oellm gather`"):
            fetch()


@pytest.mark.parametrize(("status", "cause"), [(429, "rate limit"), (503, "HTTP 503"), (404, "no such")])
def test_a_refusal_of_the_hub_is_not_blamed_on_the_network(hub, tmp_path, status, cause):
    hub.status = status
    for fetch in (lambda: find_model(NAME), lambda: prepare("piqa", tmp_path)):
        with pytest.raises(UserError, match=cause) as caught:
            fetch()
        assert "network" not in str(caught.value)


def test_a_gate_is_named_with_its_remedy(hub, monkeypatch):
    hub.gated.add(NAME)
    with pytest.raises(UserError, match=f"gated, and you are not logged in. Accept its terms at {hub.address}/{NAME}"):
        find_tokenizer(NAME, download=True)
    monkeypatch.setenv("HF_TOKEN", "hf_somebody_elses")
    with pytest.raises(UserError, match="gated, and your Hugging Face token has no access"):
        find_model(NAME)


def test_only_the_weights_that_are_read_are_fetched(hub, model, tmp_path):
    (model / "model.safetensors").rename(model / "part-1.safetensors")
    put(model / "model.safetensors.index.json", {"weight_map": {"any": "part-1.safetensors"}})
    for stray in ("pytorch_model.bin", "model-old.safetensors"):
        (model / stray).write_text("never read")
    hub.push(NAME, model)
    assert find_model(NAME).shape.dim == 32
    assert {name for name in cached_files(tmp_path) if not name.endswith(".json")} == {"part-1.safetensors"}


def test_a_login_counts_under_the_clusters_cache_and_older_downloads_are_found(hub, model, tiny_job, tmp_path):
    oellm("init", "--cluster=local", f"--output-dir={tmp_path}/scratch")
    hub.push("someone/earlier", model)
    huggingface_hub.snapshot_download("someone/earlier", cache_dir=tmp_path / "scratch/cache/hf/hub")
    hub.gated.add(NAME)
    assert "you are not logged in" in refusal("fetch", NAME)
    (tmp_path / "home").mkdir(exist_ok=True)
    (tmp_path / "home/token").write_text(TOKEN)
    assert f"{tmp_path}/scratch/cache/hf/hub/" in oellm("fetch", NAME).stderr
    hub.status = 503
    job = tiny_job({"model.tokenizer_path": "someone/earlier"})
    assert json.loads(oellm("check", job, "--json").stdout)["parameters"] == 35_072
