"""A run that diverges in a Slurm job is not continued, and its rollback is a submission like its own."""

import json
import shutil

import pytest

from oellm.cluster.monitoring.continuation import ThisJob, begin, end
from oellm.cluster.submitting.submission import Submission
from oellm.run.folder import RunFolder
from oellm.run.layout import Layout
from oellm.training.watching.rolling_back import plan_rollback
from tests.support.commands import oellm_json
from tests.support.ranks import plan_for, train


def test_a_chain_ends_with_a_divergence(tmp_path):
    submission = Submission.named_now(tmp_path / "run")
    submission.path.mkdir(parents=True)
    submission.write({"jobs": ["1", "2", "3"], "continue_by": "chain", "max_tries": 3})
    job = ThisJob("1", 0, "")
    begin(submission, job, "")
    error = {"message": "Training diverged.", "divergence": {"onset": 5}}
    RunFolder(submission.parent).write_status("failed", 9, allocation=job.allocation, error=error)
    assert end(submission, job, 1).spare_jobs == ["3", "2"] and submission.outcome()["outcome"] == "diverged"


def sbatch_lines(submitted):
    lines = [line for line in submitted["script"].splitlines() if line.startswith("#SBATCH")]
    return sorted(line for line in lines if "--job-name" not in line and "--output" not in line)


@pytest.mark.parametrize("site", ["leonardo", pytest.param("lonestar6", marks=pytest.mark.thorough)])
def test_the_rollback_asks_for_what_the_run_had(tiny_job, tmp_path, site):
    job = tiny_job({"checkpoint.interval": 2})
    options = [f"--cluster={site}", "--account=ours", "--time=2:00:00", "--reservation=night", "--nproc=1"]
    submitted = oellm_json("submit", job, *options, "--dependency=afterok:7", "--dry-run")
    run = train(job)
    (tmp_path / "submission.json").write_text(json.dumps({**submitted, "format_version": 1}))
    shutil.rmtree(run / "checkpoint/step-6")

    plan = plan_for(job)
    command = plan_rollback(plan, Layout("1.0"), sound_step=3, onset=5, last_step=6).with_lower_learning_rate
    assert command.startswith("oellm submit ") and "step-2" in command
    again = oellm_json(*command.split()[1:], "--dry-run")
    assert again["run"] == f"{run}-lower-lr" and again["image"] == submitted["image"]
    assert sbatch_lines(again) == [line for line in sbatch_lines(submitted) if "--dependency" not in line]


def test_the_rollback_lowers_the_learning_rate_of_the_matrices_too(tiny_job):
    plan = plan_for(tiny_job({"optimizer.name": "Muon", "optimizer.lr": 0.003, "optimizer.matrices.lr": 0.06}))
    command = plan_rollback(plan, Layout("1.0"), sound_step=4, onset=6, last_step=6).with_lower_learning_rate
    assert {"--optimizer.lr=0.001", "--optimizer.matrices.lr=0.02"} <= set(command.split())
