"""The bookkeeping for a wrapper that was given to sbatch by hand."""

import shutil
from pathlib import Path

import pytest

from oellm.cluster.submitting.submission import submissions_of
from oellm.config.load import load_job
from oellm.files import sha256_file, write_record
from tests.cluster.in_process import in_process
from tests.system.slurm_cluster import stand_in_image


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
    again = begin(job, monkeypatch, 1).splitlines()[:-1]  # The last line names the allocation before.
    assert again == first.replace("allocation=7.0", "allocation=7.1").splitlines()[:-1]
    (submission,) = submissions_of(tmp_path / "run")
    assert len(submission.tries()) == 2


def test_another_job_of_the_same_number_starts_afresh(tiny_job, monkeypatch):
    begin(tiny_job(), monkeypatch, 0)
    assert "/second " in begin(tiny_job(name="second"), monkeypatch, 0)
    monkeypatch.setenv("CLUSTER", "juwels")
    assert "/third " in begin(tiny_job(name="third"), monkeypatch, 1)


def test_freezing_a_job_does_not_stand_in_for_consent_to_its_plugin(tiny_job, tmp_path, monkeypatch):
    monkeypatch.setenv("OELLM_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "theirs").mkdir()
    (plugin := tmp_path / "theirs/plugin.py").write_text("# Somebody's code.")
    own = tiny_job({"job.plugin": plugin})
    theirs = tmp_path / "theirs/config.toml"
    theirs.write_text(load_job(own).to_toml())
    write_record(tmp_path / "theirs/provenance.json", {"allocations": []})
    image = stand_in_image(tmp_path / "image")
    assert "would run as you" in in_process("submit", "--local", f"--image={image}", theirs, code=2).stderr
    begin(theirs, monkeypatch, 0, code=2)
    assert f"export OELLM_TRUST_PLUGIN={sha256_file(plugin)}\n" in begin(own, monkeypatch, 0)
