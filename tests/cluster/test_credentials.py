"""No secret of the environment gets where others can read it. tests/system/test_first_hour.py follows real jobs."""

import os
import socket

import pytest

from oellm.cluster.image import build
from oellm.cluster.image.apptainer import Builder
from oellm.cluster.image.stacks import Pin
from oellm.cluster.image.wheels import fetch_wheels
from oellm.errors import RunError, UserError
from tests.cluster.in_process import in_process

CANARIES = {
    "HF_TOKEN": "canary-of-the-hub",
    "WANDB_API_KEY": "canary-of-wandb",
    "APPTAINERENV_OTHER_SECRET": "canary-passed-on",
    "ftp_proxy": "http://someone:canary-of-a-proxy@127.0.0.1:9",
}


@pytest.fixture(autouse=True)
def canaries(monkeypatch):
    for name, value in CANARIES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def submit(tiny_job):
    job = tiny_job({"training.global_batch_size": None})
    return lambda *options, **more: in_process("submit", job, "--cluster=juwels", "--dry-run", *options, **more)


def test_a_script_and_its_record_have_none(submit):
    result = submit("--json")
    assert "#SBATCH" in result.stdout and "canary" not in result.stdout + result.stderr


@pytest.mark.parametrize("name", CANARIES)
def test_one_that_is_given_as_an_option_is_refused(submit, name):
    option = f"--export=ALL,{name}={CANARIES[name]}"
    for result in (submit(option, code=2), in_process("submit", "--dry-run", option, "doctor", code=2)):
        assert f"the secret in {name}" in result.stderr and "canary" not in result.stdout + result.stderr


def test_what_only_looks_like_one_is_let_through(submit, monkeypatch, tmp_path):
    for name, value in {"SSH_KEY": str(tmp_path), "SORT_KEY": "juwels", "ORIGIN": "ssh://oellm.submit@host"}.items():
        monkeypatch.setenv(name, value)
    assert "#SBATCH" in submit().stdout


@pytest.fixture
def closed():
    """An address of the test's own, at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_pips_complaint_has_none(tmp_path, monkeypatch, closed):
    """pip hides a login in most of its messages, but not in that about an address which it cannot parse."""
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": f"http://someone:canary-of-an-index@{closed}/simple"}
    settings["PIP_PROXY"] = "http://someone:canary-of-pips-proxy@127.0.0.1:port"
    for name, value in {**settings, "PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": "", "PIP_RETRIES": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RunError, match=r"\*\*\*\*@127") as failure:
        fetch_wheels([Pin("click", "8.1.0", ("0" * 64,))], "x86_64", tmp_path)
    assert "canary" not in str(failure.value)


def test_the_log_of_a_build_has_none(tmp_path):
    program = tmp_path / "apptainer"
    program.write_text("#!/bin/sh\nenv | grep -i -e canary -e 127.0.0.1:9; exit 1\n")
    program.chmod(0o755)
    with pytest.raises(RunError, match=r"HF_TOKEN=\*\*\*\*") as failure:
        Builder(str(program), tmp_path / "build.log", 0).build("", tmp_path, "gzip")
    assert "canary" not in str(failure.value) + (tmp_path / "build.log").read_text()


def test_a_mirror_with_a_login_is_refused(tmp_path, monkeypatch):
    (tmp_path / "debootstrap").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("OELLM_DEBIAN_MIRROR", "http://someone:canary@127.0.0.1:9/debian")
    with pytest.raises(UserError, match="would stay in the image"):
        build._bootstrap_header(RunError())
