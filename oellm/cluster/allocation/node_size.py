"""The size of a node where no profile states it. Asked for nothing, Slurm gives a job one core."""

from __future__ import annotations

from dataclasses import replace

from oellm import console
from oellm.cluster.allocation.resources import Request, Resources, resolve_resources
from oellm.cluster.sites.profile import Profile
from oellm.cluster.slurm import commands as slurm
from oellm.cluster.slurm.capacity import Node, list_nodes
from oellm.cluster.slurm.inherited import variables_to_hide
from oellm.cluster.slurm.sbatch_options import Options, as_arguments

CORES = "--cpus-per-task"


def resolve_with_slurm(
    profile: Profile, request: Request, gpus: int | None, processes: int, dry_run: bool
) -> Resources:
    """Resolve a request, with the cores and GPUs that the profile does not state taken from Slurm.

    `gpus` is how many of a node's GPUs the job takes unless the request says. None is all of them.
    """
    resources = resolve_resources(profile, request)
    has_cores = resources.options.keys() & {CORES, "--cpus-per-gpu"}
    has_gpus = (
        request.gpus_per_node is not None
        or resources.partition.gpus_per_node is not None
        or "--gres" in resources.options
        or gpus == 0
        or not profile.asks_for_gpus
    )
    if has_cores and has_gpus:
        return resources
    nodes = _nodes(profile, resources.partition.name, dry_run)
    if not nodes:
        if not has_cores:
            console.warn(f"Neither the profile {profile.name} nor Slurm here gives a node's size. Give {CORES}.")
        return resources
    if not has_gpus:
        fewest = min((node.gpus for node in nodes if node.gpus), default=0)
        resources = resolve_resources(profile, replace(request, gpus_per_node=min(gpus or fewest, fewest)))
    if has_cores:
        return resources
    is_exclusive = "--exclusive" in resources.options and resources.options["--exclusive"] is None
    if is_exclusive or not profile.asks_for_gpus:
        cores = min(node.cpus for node in nodes)
    else:
        cores = share_of_cores(nodes, resources.gpus_per_node, processes)
    return replace(resources, options={**resources.options, CORES: str(_most_that_slurm_grants(resources, cores))})


def share_of_cores(nodes: list[Node], gpus: int, processes: int) -> int:
    """Give the cores for a job, in proportion to its GPUs, on the smallest node that has enough of those.

    In a job without GPUs, each process gets the cores that go with one GPU.
    """
    fitting = [node for node in nodes if node.gpus >= gpus] or nodes
    shares = []
    for node in fitting:
        if node.gpus:
            shares.append(node.cpus * min(gpus or processes, node.gpus) // node.gpus)
        else:
            shares.append(node.cpus)
    return max(1, min(shares))


def _nodes(profile: Profile, partition: str, dry_run: bool) -> list[Node]:
    if dry_run and not slurm.seems_set_up():
        return []
    try:
        return list_nodes(profile, partition or _default_partition())
    except slurm.SlurmUnavailableError as error:
        if dry_run or isinstance(error, slurm.NoSlurmError):
            return []
        raise


def _default_partition() -> str | None:
    for name in slurm.call("sinfo", "-h", "-o", "%P").split():
        if name.endswith("*"):
            return name.removesuffix("*")
    return None


def _most_that_slurm_grants(resources: Resources, cores: int) -> int:
    """A site may keep some cores for its system, or limit a job's. Where it refuses even one, sbatch will say why."""
    for eighths in (8, 7, 6, 4, 2, 1, 0):
        trial = max(1, cores * eighths // 8)
        if not refusal_of(resources.profile, {**resources.options, CORES: str(trial)}):
            return trial
    return cores


def refusal_of(profile: Profile, options: Options) -> str | None:
    """Ask what Slurm would say against such a job. Nothing is queued."""
    options = {name: value for name, value in options.items() if name not in ("--hold", "--dependency")}
    hidden = variables_to_hide(options, profile.refused_options)
    try:
        slurm.call("sbatch", "--test-only", *as_arguments(options), "--wrap=true", without=hidden)
    except slurm.RefusedError as error:
        return str(error)
    return None
