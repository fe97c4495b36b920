"""What a daily command is about: a run, or another queued command, named by folder, job file or job id."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from oellm.cluster.submission import Submission, registered_submissions, submissions_of
from oellm.errors import UserError
from oellm.training.run_folder import RunFolder


@dataclass(frozen=True)
class Target:
    run: RunFolder | None
    submissions: list[Submission]  # The oldest first. None for a run that was started by hand.

    @classmethod
    def of(cls, submission: Submission) -> Target:
        if submission.read()["command"] == "train":
            return cls(RunFolder(submission.parent), submissions_of(submission.parent))
        return cls(None, [submission])

    @property
    def path(self) -> Path:
        return self.run.path if self.run else self.submissions[0].path

    @property
    def jobs(self) -> list[str]:
        return [job for submission in self.submissions for job in submission.read()["jobs"]]


def find_target(name: str | None) -> Target:
    """Without a name, the latest submission."""
    if name is None or (name.isdigit() and not Path(name).exists()):
        for submission in reversed(registered_submissions()):
            if name is None or name in submission.read()["jobs"]:
                return Target.of(submission)
        problem = f"oellm did not submit job {name}" if name else "You have submitted nothing yet"
        raise UserError(f"{problem}. Name a run folder or a job file.")
    path = Path(name).expanduser()
    if Submission(path).exists():
        return Target.of(Submission(path.absolute()))
    run = RunFolder(_run_of(path) if path.is_file() else path)
    if not run.status.exists() and not submissions_of(run.path):
        raise UserError(f"There is no run in {run.path}. Name a run folder, its job file or a job id.")
    return Target(run, submissions_of(run.path))


def _run_of(job_file: Path) -> str:
    """Where its latest submission went, which an override may have changed; else where it says."""
    for submission in reversed(registered_submissions()):
        if submission.read().get("job_file") == str(job_file.resolve()):
            return str(submission.parent)
    from oellm.cluster.launched_job import place_run
    from oellm.cluster.profile import load_profile
    from oellm.config.cluster_paths import read_cluster_paths
    from oellm.config.load import load_job

    job = load_job(job_file)
    if not Path(job["job.dump_folder"]).expanduser().exists():
        place_run(job, read_cluster_paths(load_profile().name))
    return job["job.dump_folder"]
