from __future__ import annotations

from dataclasses import asdict

import click

from oellm.cli.options import cluster_option, json_option, print_json, print_table
from oellm.cluster.sites.profile import load_profile
from oellm.cluster.slurm.capacity import list_nodes
from oellm.errors import UserError


@click.command("nodes")
@cluster_option
@click.option("-p", "--partition", help="Only this partition's nodes.")
@click.option("--free", is_flag=True, help="Only nodes with a free GPU, or without GPUs and with a free core.")
@json_option
def command(cluster: str | None, partition: str | None, free: bool, as_json: bool) -> None:
    """Show the free GPUs, cores and memory of each node.

    \b
    Example:
      oellm nodes --partition booster --free
    """
    nodes = list_nodes(load_profile(cluster), partition)
    if partition and not nodes:
        raise UserError(f"Slurm shows no node in a partition {partition}. `sinfo -s` lists the partitions.")
    shown = nodes
    if free:
        shown = [node for node in nodes if node.free_gpus or (node.free_cpus and not node.gpus)]
    if as_json:
        print_json([asdict(node) for node in shown])
        return
    rows = [
        [
            node.name,
            ",".join(node.partitions),
            node.state,
            f"{node.free_gpus}/{node.gpus}",
            f"{node.free_cpus}/{node.cpus}",
            f"{node.free_memory_gib:.0f}/{node.memory_gib:.0f}",
        ]
        for node in shown
    ]
    print_table(["node", "partitions", "state", "free GPUs", "free CPUs", "free GiB"], rows)
    idle = sum(node.free_cpus == node.cpus for node in nodes)
    gpus = f"{sum(node.free_gpus for node in nodes):,} of {sum(node.gpus for node in nodes):,} GPUs"
    click.echo(f"{gpus} and {idle:,} of {len(nodes):,} whole nodes are free.")
