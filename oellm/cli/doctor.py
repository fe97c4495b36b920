from __future__ import annotations

import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import click

from oellm.cli.options import COUNT, TAKES_OVERRIDES, cluster_option, json_option, print_json
from oellm.cluster.sites.profile import LOCAL, load_profile
from oellm.cluster.submitting.launched_job import read_job
from oellm.config.cluster_paths import read_cluster_paths
from oellm.diagnostics.doctor import login_node as login
from oellm.diagnostics.finding import FAILED, Finding
from oellm.places import profile_files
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
    layout, findings = read_layout(os.environ), []
    for finding in _examine(arguments, cluster, layout, nproc, cpu):
        findings.append(finding)
        if not as_json:
            node = f"{os.environ.get('SLURMD_NODENAME') or platform.node()}  " if layout.nodes > 1 else ""
            click.echo(f"{node}{finding.check:11}{finding.verdict:7}{finding.detail.rstrip('.')}.")
    if as_json:
        print_json({"host": platform.node(), "checks": [asdict(finding) for finding in findings]})
    sys.exit(any(finding.verdict == FAILED for finding in findings))


def _examine(
    arguments: tuple[str, ...], cluster: str | None, layout: Layout, processes: int | None, cpu: bool
) -> Iterator[Finding]:
    can_train = find_spec("torch") is not None
    if image_record() or (can_train and "SLURMD_NODENAME" in os.environ):
        yield from _examine_node(arguments, layout, processes, cpu)
        return
    profile = load_profile(cluster)
    paths = read_cluster_paths(profile.name)
    yield from login.examine(profile, paths)
    if processes or cpu or (can_train and profile.name == LOCAL):  # A workstation is its own compute node.
        yield from _examine_node(arguments, layout, processes, cpu)
    elif arguments:
        yield login.job(arguments, profile, paths)


def _examine_node(arguments: tuple[str, ...], layout: Layout, processes: int | None, cpu: bool) -> Iterator[Finding]:
    from oellm.diagnostics.doctor import compute_node as checks  # It needs torch, which a login node lacks.

    readable, writable = [Path.cwd()], [Path(os.environ.get("TRITON_CACHE_DIR") or tempfile.gettempdir())]
    if arguments:
        job = read_job(arguments)
        outputs = [
            Path(name).expanduser().absolute() for name in (job["job.dump_folder"], job["data.cache_dir"]) if name
        ]
        readable += [path for path in job.paths() if path not in outputs]
        writable, cpu = writable + outputs, cpu or job["training.device"] == "cpu"
    finding, gpus = checks.driver(cpu)
    yield finding
    yield checks.binds(readable, writable)
    if gpus:
        yield checks.cores(processes or gpus)
        if wanted := os.environ.get("NCCL_SOCKET_IFNAME"):
            yield checks.interface(wanted)
    cluster = (image_record() or {}).get("cluster")
    yield checks.infiniband(layout.nodes > 1 and cluster in profile_files() and load_profile(cluster).infiniband)
    yield checks.compiler(gpus > 0)
    yield checks.all_reduce(layout, processes or gpus or (1 if layout.nodes > 1 else 2), gpus > 0)
