"""The commands that people type most, from the start of Python to its end."""

import sys

from oellm.diagnostics import synthetic
from tests.speed.measure import Result, medians, seconds_of
from tests.support import commands
from tests.support.jobs import TINY


def run(scratch):
    settings = {**TINY, "model.vocab_size": 512, "job.dump_folder": str(scratch / "run")}
    job = synthetic.write_job(scratch / "job", settings)
    commands.oellm("train", job)
    further = ["--training.steps=9", "--training.local_batch_size=1"]
    lines = {
        "oellm --help": [*commands.OELLM, "--help"],
        "oellm status": [*commands.OELLM, "status", scratch / "run"],
        "oellm submit --dry-run": [*commands.OELLM, "submit", job, "--cluster=juwels", "--dry-run", *further],
    }
    trials = [[sys.executable, "-c", ""], [sys.executable, "-c", "import click, numpy"], *lines.values()]
    timers = (lambda trial=trial: seconds_of(lambda: commands.run(trial, cwd=scratch)) for trial in trials)
    python, libraries, *ours = medians(*timers, repeats=9)
    yield Result("Python with click and NumPy, which checks the data", f"{libraries:.2f} s")
    for name, seconds in zip(lines, ours):
        yield Result(name, f"{seconds:.2f} s", f"Python alone {python:.2f} s")
