"""What is free on each node."""

from __future__ import annotations

import re
from dataclasses import dataclass

from oellm.cluster.sites.profile import Profile
from oellm.cluster.slurm import commands as slurm

# Widths, not separators, which older releases lack. No field holds a space.
_FIELDS = "NodeList:80,Partition:80,StateLong:40,CPUsState:40,Memory:20,AllocMem:20,Gres:400,GresUsed:400"
_TAKES_JOBS = re.compile(r"(idle|mixed|allocated|completing|planned)[-+~#%]*")


@dataclass(frozen=True)
class Node:
    name: str
    partitions: list[str]
    state: str
    gpus: int
    free_gpus: int
    cpus: int
    free_cpus: int
    memory_gib: float
    free_memory_gib: float


def gpus_in(gres: str) -> int:
    """Count the GPUs in a GRES: `gpu:a100:4(S:0-1),shard:8` has 4."""
    entries = re.sub(r"\([^)]*\)", "", gres).split(",")
    return sum(slurm.count(entry.rpartition(":")[2]) for entry in entries if entry.startswith("gpu:"))


def parse_nodes(output: str, profile: Profile) -> list[Node]:
    """Read sinfo's output, in which a node has a line for each of its partitions."""
    nodes: dict[str, Node] = {}
    for line in output.splitlines():
        fields = line.split()
        if len(fields) != 8 or fields[3].count("/") != 3:  # A banner.
            continue
        node = _parse_node(fields, profile)
        if node.name in nodes:
            nodes[node.name].partitions.extend(node.partitions)
        else:
            nodes[node.name] = node
    return list(nodes.values())


def _parse_node(fields: list[str], profile: Profile) -> Node:
    name, partition, state, cpu_states, memory, used_memory, gres, used_gres = fields
    partition = partition.rstrip("*")
    _, free_cpus, _, cpus = map(slurm.count, cpu_states.split("/"))  # Allocated, idle, other, total.
    memory_gib = slurm.count(memory) / 1024
    free_memory_gib = memory_gib - slurm.count(used_memory) / 1024
    gpus = gpus_in(gres)
    free_gpus = gpus - gpus_in(used_gres)
    if not gpus and not profile.asks_for_gpus and partition in profile.partitions:
        gpus = profile.partitions[partition].gpus_per_node or 0  # Slurm does not know of them.
        free_gpus = gpus if free_cpus == cpus else 0
    if not _TAKES_JOBS.fullmatch(state):
        free_cpus = 0
        free_memory_gib = 0.0
    if not free_cpus:  # A GPU is of no use without a core.
        free_gpus = 0
    return Node(name, [partition], state, gpus, free_gpus, cpus, free_cpus, memory_gib, free_memory_gib)


def list_nodes(profile: Profile, partition: str | None) -> list[Node]:
    only = [f"--partition={partition}"] if partition else []
    return parse_nodes(slurm.call("sinfo", "--noheader", "--Node", f"--Format={_FIELDS}", *only), profile)
