from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import click

from oellm import console
from oellm.cli.options import cluster_option, json_option, print_json, print_table
from oellm.cluster.sites.profile import load_profile
from oellm.cluster.slurm import accounting
from oellm.cluster.slurm import commands as slurm


@click.command("usage")
@cluster_option
@click.option("--since", type=click.DateTime(["%Y-%m-%d"]), help="Default: 30 days ago.")
@json_option
def command(cluster: str | None, since: datetime | None, as_json: bool) -> None:
    """Show your GPU and CPU hours, your fair share, and the priority of your waiting jobs.

    \b
    Example:
      oellm usage --since 2026-01-01
    """
    profile = load_profile(cluster)
    start = (since or datetime.now() - timedelta(days=30)).strftime("%Y-%m-%d")
    problems: list[str] = []

    def ask(what: str, question: Callable[[], Any]) -> Any:
        try:
            return question()
        except (slurm.SlurmUnavailableError, slurm.RefusedError) as error:
            problems.append(f"{what} unknown: {error}")
            return None

    spent = ask("Your hours are", lambda: accounting.spending(profile, start))
    shares = ask("Your fair share is", accounting.fair_shares)
    waiting = ask("Your priority is", accounting.priorities)
    if spent is None and shares is None and waiting is None:
        raise slurm.SlurmUnavailableError("\n".join(problems))
    for problem in problems:
        console.warn(problem)
    if as_json:
        print_json({"since": start, "accounts": spent, "fair_share": shares, "waiting": waiting})
        return
    shares = shares or {}
    rows = [_table_row(account, spent, shares) for account in sorted({*(spent or {}), *shares})]
    click.echo(f"Since {start}:")
    print_table(["account", "GPU hours", "CPU hours", "node hours", "fair share (0 to 1)"], rows)
    for job in waiting or []:
        place = f"{job['jobs_ahead']:,} job(s) ahead in {job['partition']}"
        click.echo(f"Job {job['job']} waits with priority {job['priority']:,}; {place}.")


def _table_row(account: str, spent: dict[str, dict[str, float]] | None, shares: dict[str, float]) -> list[str]:
    share = f"{shares[account]:.3f}" if account in shares else "?"
    if spent is None:
        return [account, "?", "?", "?", share]
    sums = spent.get(account, {})
    hours = [f"{sums.get(name, 0):,.2f}" for name in ("gpu_hours", "cpu_hours", "node_hours")]
    return [account, *hours, share]
