"""The daily commands and the launcher's watch, for a run that was started by hand."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

from oellm import files
from oellm.cluster.submitting.submission import Submission
from oellm.locks import locked
from oellm.run import gpu_use
from oellm.run.folder import RunFolder
from tests.cluster.in_process import in_process
from tests.support.commands import OELLM, environment, oellm, oellm_json, refusal, run
from tests.support.jobs import losses, status
from tests.system.slurm_cluster import descendants, wait_for


def start(job, tmp_path):
    process = subprocess.Popen([*OELLM, "train", job], env=environment(), stderr=subprocess.PIPE, text=True)
    wait_for(lambda: (tmp_path / "run/metrics.jsonl").exists() and len(losses(tmp_path / "run")) > 30, "steps")
    return process


def test_status_logs_and_stop(tiny_job, tmp_path):
    job = tiny_job({"training.steps": 10**6})
    with start(job, tmp_path) as process:
        assert oellm_json("status", job)[0]["state"] == "running"
        assert "oellm stop" in refusal("cancel", "run")
        oellm("stop", "run")
        assert process.wait(120) == 0
    assert "Stopped at step" in oellm("logs", "-f", "run").stdout
    assert oellm_json("status", "run")[0]["state"] == "stopped"

    RunFolder("run").write_status("running", 5, steps=9, allocation="local-1")  # As SIGKILL leaves it.
    assert oellm_json("status", "run")[0]["state"] == "interrupted"
    assert "no run in" in refusal("status", "elsewhere")


def test_submissions_within_one_second_sort_by_age(tmp_path):
    names = [Submission.named_now(tmp_path).path.name for _ in range(20)]
    assert names == sorted(names)


def test_a_hung_rank_ends_the_allocation(tiny_job, tmp_path):
    with start(tiny_job({"training.steps": 10**6, "comm.train_timeout_seconds": 2}), tmp_path) as process:
        (rank,) = descendants(process.pid)
        os.kill(rank, signal.SIGSTOP)
        assert "hung" in process.communicate(timeout=120)[1]
    assert (process.returncode, status(tmp_path / "run")["state"]) == (1, "failed")


def test_status_shows_what_nvidia_smi_told_the_launcher(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, GPU-a, 90, 10240, 81920'; echo '1, GPU-b, 70, 20480, 81920'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    folder = RunFolder(tmp_path / "run")
    folder.logs.mkdir(parents=True)
    gpu_use.record_gpu_use(folder, 0)
    folder.write_status("running", 0, steps=9, allocation="7.0")
    assert "2 GPU(s): 80% busy (the least 70%), up to 20.0 of 80 GiB" in oellm("status", "run").stdout


def as_colleague(*arguments):
    """Once its modules are loaded, since another user may not be able to read this Python."""
    script = (
        "import os, sys, oellm.cli.status, oellm.cli.logs; os.setgid(4200); os.setuid(4201)\n"
        "from oellm.cli import main; main()"
    )
    return run([sys.executable, "-c", script, *arguments]).stdout


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_a_colleague_who_may_only_read_sees_a_live_run():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        folder = RunFolder(name)
        folder.logs.mkdir()
        (folder.logs / "rank-0.log").write_text("step 5\n")
        folder.write_status("running", 5, steps=9, allocation="local-1")
        with locked(folder.lock):
            assert f"{name}: running" in as_colleague("status", name)
            assert "step 5" in as_colleague("logs", name)
        assert f"{name}: interrupted" in as_colleague("status", name)


def test_a_finished_run_is_left_alone_and_is_finished_only_with_its_model(tiny_job, tmp_path):
    job, folder = tiny_job({"training.steps": 1}), tmp_path / "run"
    oellm("train", job)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert "is finished" in oellm("train", job).stderr
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
    assert f"{folder}: finished" in in_process("status", folder).stdout
    next(folder.glob("checkpoint/step-1/*.distcp")).write_bytes(b"")
    assert f"{folder}: damaged" in in_process("status", folder).stdout
    shutil.rmtree(folder / "checkpoint")
    assert "step-1, is missing" in in_process("status", folder).stdout


@pytest.mark.skipif(os.getuid() != 0, reason="only root can mount a small disk")
def test_a_full_disk_ends_the_run_with_one_line_and_a_status(tiny_job, tmp_path):
    (tmp_path / "small").mkdir()
    settings = {"training.steps": 10**5, "checkpoint.interval": 10**5, "metrics.enable_tensorboard": True}
    train = shlex.join([*OELLM, "train", str(tiny_job({**settings, "job.dump_folder": "./small/run"}))])
    script = f"mount -t tmpfs -o size=160k none small && {{ {train} >log 2>&1; cp small/run/status.json .; }}"
    run(["unshare", "--mount", "sh", "-c", script])
    log = (tmp_path / "log").read_text()
    assert "Traceback" not in log and "No space left on device. Make room" in log.splitlines()[-1]
    assert "No space left" in status(tmp_path)["error"]["message"]


def test_stop_reaches_a_run_whose_disk_is_full(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    folder.write_status("running", 5, steps=9, allocation="local-1")
    monkeypatch.setattr(files, "aside", lambda path: full_disk(tmp_path))
    with locked(folder.lock):
        assert "saves and stops" in in_process("stop", tmp_path).stdout
    assert folder.read_stop()["reason"] == "user"


def full_disk(folder):
    (folder / "draft").symlink_to("/dev/full")
    return folder / "draft"
