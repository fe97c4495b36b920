"""End a run on purpose: after a save (`stop`), or at once (`cancel`). Nothing of it starts again."""

from __future__ import annotations

from oellm import console
from oellm.cluster import slurm
from oellm.cluster.targets import Target, is_training_here
from oellm.errors import UserError


def _forbid_further_jobs(target: Target, outcome: str) -> None:
    """This comes first, and holds without Slurm: a job that starts later reads it, and leaves."""
    for submission in target.submissions:
        if not submission.outcome():
            submission.conclude(outcome, f"The run was {outcome}.")


def stop(target: Target) -> str:
    """What happened, in a sentence."""
    run = target.run
    if run is None:
        raise UserError(f"{target.records[0]['command']} has nothing to save. Use `oellm cancel`.")
    was_open = any(not submission.outcome() for submission in target.submissions)
    _forbid_further_jobs(target, "stopped")
    status = run.read_status()
    tries = target.submissions[-1].tries() if target.submissions and was_open else []
    is_running = status.get("state") == "running"
    # A job that has begun may not have written its status yet. A STOP for one that is over stops nothing.
    by_hand = is_running and target.is_by_hand(status)
    allocation = tries[-1]["allocation"] if tries and not by_hand else status.get("allocation")
    if is_running or tries:
        run.request_stop(allocation, "user")
    try:
        jobs = slurm.own_jobs(target.jobs) if target.jobs else []
        slurm.cancel([job.id for job in jobs if job.state == "PENDING"])
    except slurm.SlurmUnavailableError as error:
        console.warn(f"{error} Jobs that wait stay queued, and leave as soon as they start.")
        return "Asked the run to save and stop."
    is_in_another_job = by_hand and not str(allocation).startswith("local")
    if any(job.state != "PENDING" for job in jobs) or is_in_another_job or is_training_here(run):
        return "The run saves and stops after its current step."
    run.stop.unlink(missing_ok=True)
    return f"Cancelled {len(jobs)} waiting job(s)." if jobs else "The run has no job. Nothing was stopped."


def cancel(target: Target) -> str:
    jobs = list(dict.fromkeys(job.id for job in slurm.own_jobs(target.jobs))) if target.jobs else []
    if not jobs:
        if target.run and is_training_here(target.run):
            raise UserError(f"{target.path} was not started through Slurm. Use `oellm stop`, or Ctrl-C twice.")
        return "There is no job to cancel."
    _forbid_further_jobs(target, "cancelled")
    slurm.cancel(jobs)
    return f"Cancelled job(s) {', '.join(jobs)}." + (" The checkpoints stay." if target.run else "")
