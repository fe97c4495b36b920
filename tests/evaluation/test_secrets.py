"""What a run on a shared machine gives away: no secret of the environment, and on one node no port."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.evaluation.support import here, write_lines
from tests.support.commands import OELLM, environment, oellm
from tests.support.ranks import RankError, train

SECRET = "canary0123456789abcdef0123456789abcdef01"  # As long as a key of Weights & Biases.
NAMES = ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "SLURM_JWT", "OELLM_ANYTHING")
SECRETS = {**dict.fromkeys(NAMES, SECRET), "PIP_INDEX_URL": f"https://me:{SECRET}@index.invalid/simple"}
LOOPBACK = {"0100007F", "00000000000000000000000001000000", "0000000000000000FFFF00000100007F"}


def leaks(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def listening(pid):
    """The addresses on which a process and its descendants listen, as /proc writes them."""
    found = set()
    with contextlib.suppress(OSError):  # It may end at any moment.
        handles = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
        for table in Path(f"/proc/{pid}/net").glob("tcp*"):
            rows = map(str.split, table.read_text().splitlines()[1:])
            found |= {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in handles}
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            found = found.union(*map(listening, children.read_text().split()))
    return found


def test_a_run_and_all_that_is_made_of_it(tiny_job, byte_tokenizer, tmp_path, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    text = write_lines(tmp_path / "text.jsonl", [{"text": f"Document {n}."} for n in range(99)])
    said = oellm("tokenize", text, "--tokenizer", byte_tokenizer, "--output", tmp_path / "tokens").stderr
    job, ports = tiny_job({"data.chunks_dir": tmp_path / "tokens", "job.print_config": True}), set()
    with (tmp_path / "screen").open("w") as screen:
        process = subprocess.Popen([*OELLM, "train", job, "--nproc=2"], env=environment(), stdout=screen, stderr=screen)
        while process.poll() is None:
            ports |= listening(process.pid)
            time.sleep(0.05)
    assert process.returncode == 0, (tmp_path / "screen").read_text()
    assert len(ports) >= 3 and {port.partition(":")[0] for port in ports} <= LOOPBACK  # The store, and each rank.

    said += here("check", job, "--json") + here("version", "--json") + here("generate", tmp_path / "run", "--record")
    said += here("export", tmp_path / "run", "--output", tmp_path / "model")
    said += here("report", tmp_path / "run", "--output", tmp_path / "report.html")
    assert SECRET not in said and leaks(tmp_path) == []


def with_secrets_and_a_fault():
    os.environ.update(SECRETS)
    sys.modules["oellm.training.checkpoints"].Checkpoints.save = None


def test_the_files_of_wandb_and_of_a_failure(tiny_job, tmp_path):
    with pytest.raises(RankError, match=r"(?s)Traceback.*not callable"):
        train(tiny_job({"metrics.enable_wandb": True}), prepare=with_secrets_and_a_fault)
    (record,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert b"global_avg_loss" in record.read_bytes() and leaks(tmp_path) == []
