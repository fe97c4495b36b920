"""The bookkeeping for a wrapper that was given to sbatch by hand."""

import shutil
from pathlib import Path

import pytest

from oellm.cluster.submission import submissions_of
from tests.cluster.in_process import in_process


def begin(job, monkeypatch, restarts, **options):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    return in_process("allocation", "begin", f"--image=build-{restarts}.sif", "--may-requeue", job, **options).stdout


EDITS = {
    "broken": lambda job: job.write_text("not TOML"),
    "removed": Path.unlink,
    "redirected": lambda job: job.write_text(job.read_text().replace('/run"', '/elsewhere"')),
    "broken paths": lambda job: (job.parent / "user/cluster_paths.toml").write_text("not TOML"),
    "unregistered": lambda job: shutil.rmtree(job.parent / "state"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_requeued_job_keeps_what_its_first_start_froze(tiny_job, tmp_path, monkeypatch, edit):
    job = tiny_job()
    (tmp_path / "user").mkdir()
    first = begin(job, monkeypatch, 0)
    EDITS[edit](job)
    assert begin(job, monkeypatch, 1) == first.replace("allocation=7.0", "allocation=7.1")
    (submission,) = submissions_of(tmp_path / "run")
    assert len(submission.tries()) == 2


def test_another_job_of_the_same_number_starts_afresh(tiny_job, monkeypatch):
    begin(tiny_job(), monkeypatch, 0)
    assert "/second " in begin(tiny_job(name="second"), monkeypatch, 0)
    monkeypatch.setenv("CLUSTER", "juwels")
    assert "/third " in begin(tiny_job(name="third"), monkeypatch, 1)
