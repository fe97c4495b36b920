from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import click

from oellm import console
from oellm.cli import cluster_options
from oellm.cli.options import print_json, print_table
from oellm.cluster.allocation.resources import in_hours
from oellm.cluster.container.launch_setup import Setup
from oellm.cluster.container.run_here import train_locally
from oellm.cluster.submitting.fetching import fetch_for_job
from oellm.cluster.submitting.script import quote
from oellm.errors import RunError, UserError
from oellm.studies import sweep
from oellm.studies.sweep import Member


@click.command("sweep", cls=cluster_options.TakesSbatchOptions)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="CONFIG [--section.key=value ...]")
@click.option("--grid", "axes", multiple=True, metavar="KEY=VALUE,...", help="A job key and its values. Repeatable.")
@cluster_options.allocation_options
@cluster_options.training_options
def command(words: tuple[str, ...], axes: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Queue a run for each combination of values, in <job.dump_folder>/sweep/. It takes the options of `submit`.

    All runs are checked, and their total cost is shown, before the first is queued. Run again, it queues
    only those that are neither finished nor in the queue. `status`, `stop` and `report` take the sweep's folder.

    \b
    Examples:
      oellm sweep job.toml --grid optimizer.lr=1e-3,3e-3,1e-2 --dry-run
      oellm sweep job.toml --grid optimizer.lr=1e-3,3e-3 --grid debug.seed=1,2 --nodes 2
    """
    if not axes:
        raise UserError("Name what to vary, as in --grid optimizer.lr=1e-3,3e-3.")
    if as_json and flags["local"] and not flags["dry_run"]:
        raise UserError("--local shows the training's own output, so it takes --json only with --dry-run.")
    arguments, passed_on = cluster_options.sort_words(words, flags)
    setup = cluster_options.setup_from(flags, needs_image=not flags["local"])
    members = sweep.expand(arguments, axes, setup.paths, flags["dataset"])
    sweep.find_states(members, needs_slurm=not (flags["dry_run"] or flags["local"]))
    if not flags["local"]:
        is_for_cpus = all(member.job["training.device"] == "cpu" for member in members)
        resources = cluster_options.resources_from(flags, setup, passed_on, 0 if is_for_cpus else flags["nproc"])
        sweep.check_members(
            members, setup, resources, cluster_options.survival(flags), flags["nproc"], flags["dry_run"]
        )
    else:
        sweep.check_local_members(members, flags["nproc"])
    for warning in sweep.warnings_of(members):
        console.warn(warning)
    if not as_json:
        rows = [[m.run.path.name, m.state, _action(m), _hours(m)] for m in members]
        print_table(["run", "state", "action", "GPU hours"], rows)
        click.echo("\n".join(_totals(members)))
    if flags["dry_run"]:
        console.note("This was a dry run: nothing was started.")
    elif flags["local"]:
        _train_in_turn(members, setup, flags["nproc"])
    else:
        sweep.queue_members(members)
    if as_json:
        print_json(_facts(members))
    elif not flags["dry_run"]:
        folder = quote(sweep.folder_of(members))
        click.echo(f"`oellm status {folder}` shows the runs, and `oellm report {folder}` compares them.")


def _action(member: Member) -> str:
    return "none" if not member.is_due else "start" if member.state == "new" else "continue"


def _estimate(members: list[Member]) -> float | None:
    """None unless every run that is due has one."""
    hours = [member.checked.gpu_hours if member.checked else None for member in members if member.is_due]
    return None if None in hours else sum(share or 0 for share in hours)


def _hours(member: Member) -> str:
    hours = _estimate([member])
    return "?" if hours is None else in_hours(hours) if hours else ""


def _totals(members: list[Member]) -> list[str]:
    due, hours = [member for member in members if member.is_due], _estimate(members)
    if not due:
        return [f"All {len(members)} run(s) are finished or under way."]
    lines = [f"{len(due)} of {len(members)} run(s) to train."]
    if hours:
        lines[0] += f" Together they need about {in_hours(hours)} GPU hours, by the estimate of `check`."
    if checked := [member.checked for member in due if member.checked]:
        longest = max(checked, key=lambda job: sum(job.sizing.time_limits))
        are_alike = all(job.sizing == longest.sizing for job in checked)
        lines.append(f"{'Each' if are_alike else 'The longest'} on {longest.summary}")
        if (most := _most_gpu_hours(members)) is not None:
            lines.append(f"The jobs' time limits allow {in_hours(most)} GPU hours in all.")
    return lines


def _most_gpu_hours(members: list[Member]) -> float | None:
    """None where nothing bounds it, or no GPU is used."""
    checked = [member.checked for member in members if member.checked]
    if not checked or any(job.sizing.continue_by == "requeue" for job in checked):
        return None
    return sum(job.resources.gpu_hours_of(sum(job.sizing.time_limits)) for job in checked) or None


def _facts(members: list[Member]) -> dict[str, Any]:
    runs = [
        {
            "run": str(member.run.path),
            "settings": member.settings,
            "state": member.state,
            "action": _action(member),
            "gpu_hours": _estimate([member]),
            "time_limits": member.checked.sizing.time_limits if member.checked else [],
            "jobs": member.jobs,
        }
        for member in members
    ]
    totals = {"gpu_hours": _estimate(members), "most_gpu_hours": _most_gpu_hours(members)}
    return {"folder": str(sweep.folder_of(members)), **totals, "runs": runs}


def _train_in_turn(members: list[Member], setup: Setup, processes: int | None) -> None:
    """A run that diverges does not keep the others from their turn. A mistake or Ctrl-C does."""
    failed, has_image = [], setup.image.path.exists()
    if not has_image:
        if not find_spec("torchtitan"):
            raise UserError("There is no image, and this Python cannot train. Run `oellm build`, or give --image.")
        console.note("There is no image, so the runs train in this Python.")
    for member in filter(lambda member: member.is_due, members):
        console.note(f"\nTraining {member.run.path}.")
        fetch_for_job(member.job, setup.profile)
        code = train_locally(member.job, setup, processes) if has_image else sweep.train_here(member.job, processes)
        if code == RunError.exit_code:
            failed.append(member.run.path.name)
        elif code or member.run.read_status().get("state") != "finished":
            kind = UserError if code == UserError.exit_code else RunError
            raise kind(f"The sweep ends, since {member.run.path.name} did not finish. The same command continues it.")
    if failed:
        raise RunError(f"These runs failed: {', '.join(failed)}. `oellm logs RUN` says why.")
