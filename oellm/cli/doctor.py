from __future__ import annotations

import os
import platform
import sys
from collections.abc import Iterator
from importlib.util import find_spec

import click

from oellm.cli.options import COUNT, TAKES_OVERRIDES, cluster_option, json_option, print_json
from oellm.cluster.sites.profile import LOCAL, load_profile
from oellm.cluster.submitting.launched_job import read_job
from oellm.config.cluster_paths import read_cluster_paths
from oellm.diagnostics.doctor import login_node
from oellm.diagnostics.finding import Finding
from oellm.run.layout import Layout, read_layout
from oellm.versions import image_record


@click.command("doctor", context_settings=TAKES_OVERRIDES)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[CONFIG [--section.key=value ...]]")
@click.option("--nproc", type=COUNT, help="Ranks on this node. Default: one for each GPU, or two on a lone CPU node.")
@click.option("--cpu", is_flag=True, help="Leave the GPUs out on purpose.")
@cluster_option
@json_option
def command(arguments: tuple[str, ...], nproc: int | None, cpu: bool, cluster: str | None, as_json: bool) -> None:
    """Find what would make a job fail, and say what helps. The exit code is 1 if a check fails.

    On a login node: the site's first steps, storage, building, the image, and whether Slurm takes your jobs.
    In a job or in the image: driver, binds, cores, InfiniBand, a compile, and an all-reduce.
    With a job file, its paths are checked too.

    \b
    Examples:
      oellm doctor
      oellm submit --nodes 2 doctor
      apptainer run --nv titan.sif doctor job.toml
    """
    layout = read_layout(os.environ)
    prefix = ""
    if layout.nodes > 1:  # All nodes write to one log.
        prefix = f"{os.environ.get('SLURMD_NODENAME') or platform.node()}  "
    findings = []
    for finding in _examine(arguments, cluster, layout, nproc, cpu):
        findings.append(finding)
        if not as_json:
            click.echo(f"{prefix}{finding.check:11}{finding.verdict:7}{finding.detail.rstrip('.')}.")
    if as_json:
        checks = [{"check": each.check, "verdict": each.verdict, "detail": each.detail} for each in findings]
        print_json({"host": platform.node(), "checks": checks})
    if any(finding.has_failed for finding in findings):
        sys.exit(1)


def _examine(
    arguments: tuple[str, ...], cluster: str | None, layout: Layout, processes: int | None, cpu: bool
) -> Iterator[Finding]:
    can_train = find_spec("torch") is not None
    is_compute_node = bool(image_record()) or (can_train and "SLURMD_NODENAME" in os.environ)
    if not is_compute_node:
        profile = load_profile(cluster)
        paths = read_cluster_paths(profile.name)
        yield from login_node.examine(profile, paths)
        is_workstation = can_train and profile.name == LOCAL  # It is its own compute node.
        if not (is_workstation or processes or cpu):
            if arguments:
                yield login_node.job(arguments, profile, paths)
            return
    from oellm.diagnostics.doctor import compute_node  # It needs torch, which a login node lacks.

    job = read_job(arguments, cluster) if arguments else None
    yield from compute_node.examine(job, layout, processes, cpu)
