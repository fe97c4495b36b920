"""`sweep --local`: the runs train one after another on this machine."""

from __future__ import annotations

import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from oellm import console
from oellm.cluster.container.launch_setup import Setup
from oellm.cluster.container.run_here import run_in_foreground, train_locally
from oellm.cluster.submitting.fetching import fetch_for_job
from oellm.config.job import Job
from oellm.errors import RunError, UserError, error_of_exit_code
from oellm.plugin_loading.plugin_file import read_plugin
from oellm.studies.sweep import Member, due_members


def train_in_turn(members: list[Member], setup: Setup, processes: int | None) -> None:
    """Train the runs that are due. One that diverges does not stop the others, but a mistake or Ctrl-C does."""
    has_image = setup.image.path.exists()
    if not has_image:
        if not find_spec("torchtitan"):
            raise UserError("There is no image, and this Python cannot train. Run `oellm build`, or give --image.")
        console.note("There is no image, so the runs train in this Python.")
    failed = []
    for member in due_members(members):
        console.note(f"\nTraining {member.run.path}.")
        fetch_for_job(member.job, setup.profile)
        if has_image:
            code = train_locally(member.job, setup, processes)
        else:
            code = _train_here(member.job, processes)
        if code == RunError.exit_code:
            failed.append(member.run.path.name)
        elif code or member.run.read_status().get("state") != "finished":
            message = f"The sweep ends, since {member.run.path.name} did not finish. The same command continues it."
            raise error_of_exit_code(code, message)
    if failed:
        raise RunError(f"These runs failed: {', '.join(failed)}. `oellm logs RUN` says why.")


def _train_here(job: Job, processes: int | None) -> int:
    """Run `train` in this Python, and return its exit code."""
    if job["job.plugin"]:
        job = job.with_values({"job.plugin": os.path.expanduser(job["job.plugin"])})
        read_plugin(job)  # Asks for consent where that is due: the copy below passes for the user's own file.
    with tempfile.TemporaryDirectory(prefix="oellm-") as scratch:
        frozen = Path(scratch, job.path.name)
        frozen.write_text(job.to_toml(), encoding="utf-8")
        ranks = [f"--nproc={processes}"] if processes else []
        return run_in_foreground([sys.executable, "-m", "oellm", "train", str(frozen), *ranks])
