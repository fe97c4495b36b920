"""The daily commands and the launcher's watch, for a run that was started by hand."""

import os
import signal
import subprocess

from oellm.cluster.submission import Submission
from oellm.run import gpu_use
from oellm.run.folder import RunFolder
from tests.support.commands import OELLM, environment, oellm, oellm_json, refusal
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
    run = RunFolder(tmp_path / "run")
    run.logs.mkdir(parents=True)
    gpu_use.record_gpu_use(run, 0)
    run.write_status("running", 0, steps=9, allocation="7.0")
    assert "2 GPU(s): 80% busy (the least 70%), up to 20.0 of 80 GiB" in oellm("status", "run").stdout
