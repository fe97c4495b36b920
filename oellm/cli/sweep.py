from __future__ import annotations

from typing import Any

import click

from oellm import console
from oellm.cli import cluster_options
from oellm.cli.options import print_json, print_table, print_warnings
from oellm.cluster.allocation.resources import in_hours
from oellm.cluster.submitting.script import quote
from oellm.errors import UserError
from oellm.studies import sweep
from oellm.studies.local_sweep import train_in_turn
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
    if flags["local"]:
        sweep.check_local_members(members, flags["nproc"])
    else:
        is_for_cpus = all(member.job["training.device"] == "cpu" for member in members)
        resources = cluster_options.resources_from(flags, setup, passed_on, 0 if is_for_cpus else flags["nproc"])
        sweep.check_members(
            members, setup, resources, cluster_options.survival(flags), flags["nproc"], flags["dry_run"]
        )
    print_warnings(sweep.warnings_of(members))
    if not as_json:
        rows = [[member.run.path.name, member.state, member.action, _hours(member)] for member in members]
        print_table(["run", "state", "action", "GPU hours"], rows)
        click.echo("\n".join(_totals(members)))
    if flags["dry_run"]:
        console.note("This was a dry run: nothing was started.")
    elif flags["local"]:
        train_in_turn(members, setup, flags["nproc"])
    else:
        sweep.queue_members(members)
    if as_json:
        print_json(_facts(members))
    elif not flags["dry_run"]:
        folder = quote(sweep.folder_of(members))
        click.echo(f"`oellm status {folder}` shows the runs, and `oellm report {folder}` compares them.")


def _hours(member: Member) -> str:
    hours = sweep.estimated_gpu_hours([member])
    if hours is None:
        return "?"
    return in_hours(hours) if hours else ""


def _totals(members: list[Member]) -> list[str]:
    due = sweep.due_members(members)
    hours = sweep.estimated_gpu_hours(members)
    if not due:
        return [f"All {len(members)} run(s) are finished or under way."]
    lines = [f"{len(due)} of {len(members)} run(s) to train."]
    if hours:
        lines[0] += f" Together they need about {in_hours(hours)} GPU hours, by the estimate of `check`."
    checked = [member.checked for member in due if member.checked]
    if checked:
        longest = max(checked, key=lambda job: sum(job.sizing.time_limits))
        are_alike = all(job.sizing == longest.sizing for job in checked)
        lines.append(f"{'Each' if are_alike else 'The longest'} on {longest.summary}")
        most = sweep.most_gpu_hours(members)
        if most is not None:
            lines.append(f"The jobs' time limits allow {in_hours(most)} GPU hours in all.")
    return lines


def _facts(members: list[Member]) -> dict[str, Any]:
    runs = [
        {
            "run": str(member.run.path),
            "settings": member.settings,
            "state": member.state,
            "action": member.action,
            "gpu_hours": sweep.estimated_gpu_hours([member]),
            "time_limits": member.checked.sizing.time_limits if member.checked else [],
            "jobs": member.jobs,
        }
        for member in members
    ]
    totals = {"gpu_hours": sweep.estimated_gpu_hours(members), "most_gpu_hours": sweep.most_gpu_hours(members)}
    return {"folder": str(sweep.folder_of(members)), **totals, "runs": runs}
