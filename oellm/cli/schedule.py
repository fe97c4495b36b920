from __future__ import annotations

from pathlib import Path

import click

from oellm.cli import plot
from oellm.cli.options import TAKES_OVERRIDES, job_arguments, json_option, print_json, print_warnings
from oellm.cluster.submitting.launched_job import read_job
from oellm.data.loading.mixing import Cursor
from oellm.planning.length import resolve_steps
from oellm.planning.origin.find import checkpoint_in
from oellm.planning.origin.origin import INITIAL_STEP, LOAD_PATH, MODEL_ONLY
from oellm.planning.outline import make_outline
from oellm.planning.schedule import resolve_learning_rates
from oellm.run.checkpoint_folder import Progress, newest_saved
from oellm.run.folder import RunFolder

MAX_STEPS = 20_000_000


@click.command("schedule", context_settings=TAKES_OVERRIDES)
@job_arguments
@json_option
def command(arguments: tuple[str, ...], as_json: bool) -> None:
    """Plot the learning rate of every update. It needs no data and no tokenizer.

    \b
    Example:
      oellm schedule job.toml --lr_scheduler.cooldown_ratio=0.2
    """
    job = read_job(arguments)
    run = RunFolder(job["job.dump_folder"])
    # A run's checkpoint, or its parent's, gives the keys that the job leaves open.
    if newest_saved(run.checkpoints) or checkpoint_in(Path(job[LOAD_PATH] or run.checkpoints).expanduser()):
        outline = make_outline(job, ranks=None, will_train=False)
        job = outline.job
        warnings = outline.warnings
        start = outline.start.schedule_start
        learning_rates = outline.learning_rates
    else:
        start = max(job[INITIAL_STEP], 0) if job[MODEL_ONLY] else 0
        if start >= job["training.steps"] and not job["training.tokens"]:
            raise job.error("training.steps", f"must be above checkpoint.initial_step = {start}.")
        warnings = list(job.notes)
        job = resolve_steps(job, start)
        job, learning_rates = resolve_learning_rates(job, Progress(Cursor(start), schedule_start=start), warnings)
    print_warnings(warnings)
    if job["training.steps"] > MAX_STEPS:
        raise job.error("training.steps", f"is above {MAX_STEPS:,}, too many to list. Did you mean training.tokens?")
    listed = [learning_rates.at_step(step) for step in range(start + 1, job["training.steps"] + 1)]
    if as_json:
        print_json({"lr": listed})
        return
    click.echo(plot.curve(listed, "learning rate", first_step=start + 1))
    first = start + 1
    for phase in learning_rates.schedule.phases:
        steps = f"steps {first:,} to {first + phase.steps - 1:,}"
        click.echo(f"{phase.name:9} {steps}: {phase.curve}, {phase.lr_at(0):.3g} to {phase.lr_at(phase.steps - 1):.3g}")
        first += phase.steps
