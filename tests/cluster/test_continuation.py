"""Which failures are a node's, and what the batch script is told of them."""

import fcntl
import json
import os
import subprocess
import time
from dataclasses import replace

import pytest

from oellm import locks
from oellm.cluster.monitoring.continuation import ThisJob, begin, end
from oellm.cluster.sites.profile import load_profile
from oellm.cluster.submitting.script import Container, container_lines, render_wrapper
from oellm.cluster.submitting.submission import Submission
from oellm.locks import is_locked, owner_file
from oellm.run.folder import RunFolder
from oellm.run.layout import read_layout
from oellm.run.node_faults import FOLDER_VARIABLE, is_gpu_fault, read_faults
from tests.support.commands import oellm

FIRST, SECOND = ThisJob("1", 0, ""), ThisJob("2", 0, "")


@pytest.fixture
def chain(tmp_path, monkeypatch):
    """Its first job has begun on n1, and this process is on n2."""
    submission = Submission.named_now(tmp_path / "run")
    submission.path.mkdir(parents=True)
    submission.write({"jobs": ["1", "2", "3"], "continue_by": "chain", "max_tries": 3})
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    begin(submission, FIRST, "")
    monkeypatch.setenv("SLURMD_NODENAME", "n2")
    return submission


@pytest.fixture
def hold_lock(chain):
    run = RunFolder(chain.parent)
    with run.lock.open("w") as file:

        def hold(allocation, silent_seconds):
            fcntl.flock(file, fcntl.LOCK_EX)
            facts = {"machine": "other", "pid": 1, "started": 0, "host": "n1", "inode": run.path.stat().st_ino}
            owner_file(run.lock).write_text(json.dumps({**facts, "allocation": allocation, "folder": str(run.path)}))
            os.utime(owner_file(run.lock), (time.time() - silent_seconds,) * 2)
            return run.lock

        yield hold


def blamed(submission):
    return [fault.node for fault in read_faults(submission.faults)]


def test_the_lock_of_a_process_that_cannot_die_is_taken_over(chain, hold_lock):
    lock = hold_lock("1.0", silent_seconds=locks.DEAD_AFTER_SECONDS)
    assert begin(chain, SECOND, "").action == "train"
    assert not is_locked(lock) and blamed(chain) == ["n1"]


def test_an_earlier_job_that_still_writes_keeps_its_lock_and_the_chain_goes_on(chain, hold_lock, monkeypatch):
    lock = hold_lock("1.0", silent_seconds=0)
    monkeypatch.setattr(time, "sleep", lambda _: os.utime(owner_file(lock), (time.time() + 1,) * 2))
    begin(chain, SECOND, "")
    assert is_locked(lock) and blamed(chain) == ["n1"]
    assert end(chain, SECOND, 2).later_jobs == ["3"] and not chain.outcome()


def test_a_second_run_in_the_folder_is_a_mistake(chain, hold_lock):
    lock = hold_lock("77.0", silent_seconds=locks.DEAD_AFTER_SECONDS)
    begin(chain, SECOND, "")
    assert is_locked(lock) and not blamed(chain)
    assert end(chain, SECOND, 2).spare_jobs == ["3"] and chain.outcome()["outcome"] == "misconfigured"


@pytest.mark.parametrize(
    ("message", "is_fault"),
    [
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("CUDA error: device-side assert triggered", False),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
    ],
)
def test_only_errors_of_the_hardware_are_the_nodes(message, is_fault):
    assert is_gpu_fault(RuntimeError(message)) == is_fault


def test_a_gpu_error_in_mid_run_names_its_node(tiny_job, tmp_path):
    (tmp_path / "fault.py").write_text(
        "import torch\n"
        "class Faulty(torch.optim.SGD):\n"
        "    def step(self):\n"
        "        raise RuntimeError('CUDA error: uncorrectable ECC error encountered')\n"
        "def build_optimizer(groups, *_, **__):\n"
        "    return Faulty(groups)\n"
    )
    variables = {FOLDER_VARIABLE: tmp_path / "faults", "SLURM_JOB_ID": 7, "SLURMD_NODENAME": "n1"}
    oellm("train", tiny_job({"job.plugin": tmp_path / "fault.py"}), env=variables, code=1)
    (fault,) = read_faults(tmp_path / "faults")
    assert (fault.allocation, fault.node) == ("7.0", "n1") and "ECC" in fault.problem


def test_parastation_counts_restarts_under_another_name(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "7", "SLURM_JOB_RESTART_COUNT": "2"})
    job = ThisJob.from_environment("JobId=7\n   Restarts=2")
    assert job.allocation == read_layout(os.environ).allocation == "7.2" and not job.is_requeued


def test_a_job_knows_of_gpus_that_slurm_does_not_count():
    assert "export OELLM_GPUS_ON_NODE=3" in render_wrapper(load_profile("lonestar6"))


@pytest.mark.parametrize(("more", "binds"), [({}, "/a"), ({"SINGULARITY_BIND": "/b"}, "/a,/b")])
def test_singularity_gets_apptainers_binds_and_no_flag_that_it_lacks(more, binds):
    profile = replace(load_profile("local"), container_options=["--unsquash"], binds=[])
    show = 'echo "$APPTAINER_BIND $SINGULARITY_BIND $APPTAINER_UNSQUASH ${container[*]}"'
    script = "\n".join([*container_lines(Container(profile, "image.sif")), show])
    shown = subprocess.check_output(["/bin/bash", "-c", script], env={"APPTAINER_BIND": "/a", **more}, text=True)
    assert shown == f"{binds} {binds} 1 apptainer run --no-eval\n"
