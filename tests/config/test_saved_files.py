"""Job files, cluster_paths.toml and profiles, as people save them."""

import re

import pytest

from oellm.cluster.sites.profile import read_profile
from oellm.config.cluster_paths import read_cluster_paths
from oellm.config.job_paths import paths_of
from oellm.config.load import load_job
from oellm.errors import UserError
from tests.support.ranks import plan_for


def read_job(path):
    job = load_job(path)
    paths_of(job)
    return job["quantize.linear.float8.filter_fqns"], job["training.seq_len"]


def read_paths(path):
    keys = read_cluster_paths("site").dataset("my-data", "neox")
    return [keys["data.chunks_dir"].name], keys["data.min_doc_len"]


def read_site(path):
    profile = read_profile(path)
    return [profile.partition("gpu-a100").gpu], profile.qos["long"].max_nodes


# Each has a text on line 2, and a count on line 4.
KINDS = {
    "job": (read_job, '[quantize.linear.float8]\nfilter_fqns = ["a-b"]\n[training]\nseq_len = 10000\n'),
    "paths": (read_paths, '[dataset.my-data.neox.site]\ntrain_chunks = "a-b"\n# Tokens.\nmin_doc_len = 10000\n'),
    "profile": (read_site, '[partitions.gpu-a100]\ngpu = "a-b"\n[qos.long]\nmax_nodes = 10000\n'),
}


@pytest.fixture(params=KINDS)
def read_changed(request, tmp_path, monkeypatch):
    monkeypatch.setenv("OELLM_HOME", str(tmp_path))
    (read, text), path = KINDS[request.param], tmp_path / "user/cluster_paths.toml"
    path.parent.mkdir()

    def changed(change):
        content = change(text)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path)

    return changed


SAME = {
    "as it is": lambda text: text,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "joined files": lambda text: "".join(f"\ufeff{line}" for line in text.splitlines(keepends=True)),
    "UTF-16 with its mark": lambda text: text.encode("utf-16"),
    "UTF-16": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "dashes": lambda text: text.replace("_", "-"),
    "1e4": lambda text: text.replace("10000", "1e4"),
    "quoted tables": lambda text: re.sub(r"(?m)^\[(.*)\]$", r'["\1"]', text),
    "quoted parts": lambda text: re.sub(r"(?m)^\[(\w+)\.", r"[ '\1' . ", text),
}
UNCLEAR = {
    "1.5": (lambda text: text.replace("10000", "1.5"), r"whole number, not 1\.5"),
    "both spellings": (lambda text: text + text.splitlines()[3].replace("_", "-"), "twice"),
    "twice": (lambda text: text + text.splitlines()[3] + "\n", "line 5.*stands once"),
    "both headers": (lambda text: text + SAME["quoted tables"](text).split("\n[")[0], "twice"),
    "Latin-1": (lambda text: text.replace("a-b", "é").encode("latin-1"), "line 2.*not UTF-8"),
    "placeholder": (lambda text: text.replace("a-b", "/p/<YOUR_PROJECT>"), "placeholder <YOUR_PROJECT>"),
    "small placeholder": (lambda text: text.replace("a-b", "<user name>"), "placeholder <user name>"),
    "bare placeholder": (lambda text: text.replace("10000", "<N>"), "line 4"),
    "curly quotes": (lambda text: text.replace('"a-b"', "“a-b”"), "line 2.*straight quotes"),
    "thousands": (lambda text: text.replace("10000", "10,000"), "line 4.*10_000"),
    "no quotes": (lambda text: text.replace("10000", "many"), "line 4.*in straight quotes"),
    "quoted count": (lambda text: text.replace("10000", '"10000"'), "quotes out"),
    "Markdown": (lambda text: f"```toml\n{text}```", "line 1"),
    "open bracket": (lambda text: text.replace("10000", "[1,\n2,"), "end of document"),
}


@pytest.mark.parametrize("change", SAME)
def test_the_meaning_is_the_same(read_changed, change):
    assert read_changed(SAME[change]) == (["a-b"], 10_000)


@pytest.mark.parametrize("case", UNCLEAR)
def test_what_is_unclear_is_refused_with_the_file_and_the_cause(read_changed, case):
    change, message = UNCLEAR[case]
    with pytest.raises(UserError, match=rf"user/cluster_paths\.toml.*{message}"):
        read_changed(change)


def test_arrays_of_tables(tmp_path):
    path, text = tmp_path / "job.toml", '[[optimizer.groups]]\nmatch = "a"\n[[optimizer.groups]]\nmatch = "b"\n'
    path.write_text(f"{text}lr-factor = 2")
    assert load_job(path)["optimizer.groups"][1] == {"match": ["b"], "lr_factor": 2}
    path.write_text(f"{text}lr-factor = 2\nlr_factor = 3")
    with pytest.raises(UserError, match=r"entry 2: lr_factor is set twice"):
        load_job(path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"job.dump_folder": "runs/<YOUR_PROJECT>"}, "placeholder <YOUR_PROJECT>"),
        ({"job.dump_folder": "runs/YOUR_PROJECT/a"}, "placeholder YOUR_PROJECT"),
        ({"data.sources": [{"name": "a", "path": "<DATA>"}]}, "placeholder <DATA>"),
        ({"job.dump_folder": "$SCRATCH/runs"}, "expands no variables"),
        ({"job.dump_folder": "~scratch-of-mine/runs"}, "no user's home"),
    ],
)
def test_a_job_that_is_still_a_template_does_not_run(tiny_job, settings, message):
    with pytest.raises(UserError, match=rf"run\.toml: .*{message}"):
        plan_for(tiny_job(settings))


def test_a_placeholder_that_is_not_used_does_no_harm(tiny_job, tokens):
    unused = {"job.description": "<b>", "benchmarks.enable": False, "benchmarks.lambada_path": "<FILE>"}
    assert plan_for(tiny_job({**unused, "data.chunks_dir": "<DATA>"}), f"--data.chunks_dir={tokens}").dataset.sources


def test_placeholders_in_the_names_of_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OELLM_HOME", str(tmp_path))
    (tmp_path / "user").mkdir()
    (tmp_path / "user/cluster_paths.toml").write_text('["cluster.site"]\n["cluster.<YOUR_CLUSTER>"]\naccount = "a"')
    assert read_cluster_paths("site").tables == {"cluster": {}}
    assert "placeholder <YOUR_CLUSTER>. Fill it in." in capsys.readouterr().err
    (tmp_path / "site.toml").write_text('hostnames = ["(?P<n>a)"]\n[partitions."<PARTITION>"]')
    with pytest.raises(UserError, match=r"placeholder <PARTITION>"):
        read_profile(tmp_path / "site.toml")
