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
    """`gpu:a100:4(S:0-1),shard:8` has 4."""
    entries = re.sub(r"\([^)]*\)", "", gres).split(",")
    return sum(slurm.count(entry.rpartition(":")[2]) for entry in entries if entry.startswith("gpu:"))


def parse_nodes(output: str, profile: Profile) -> list[Node]:
    nodes: dict[str, Node] = {}
    for row in (line.split() for line in output.splitlines()):
        if len(row) != 8 or row[3].count("/") != 3:
            continue
        name, partition, state, cpu_states, memory, used_memory, gres, used_gres = row
        partition = partition.rstrip("*")
        if name in nodes:
            nodes[name].partitions.append(partition)
            continue
        _, free_cpus, _, cpus = map(slurm.count, cpu_states.split("/"))
        gpus, free_gpus = gpus_in(gres), gpus_in(gres) - gpus_in(used_gres)
        if not gpus and not profile.asks_for_gpus and partition in profile.partitions:
            gpus = profile.partitions[partition].gpus_per_node or 0  # Slurm does not know of them.
            free_gpus = gpus * (free_cpus == cpus)
        is_open = bool(_TAKES_JOBS.fullmatch(state))
        total, free = slurm.count(memory) / 1024, (slurm.count(memory) - slurm.count(used_memory)) / 1024
        # A GPU is of no use without a core.
        free_gpus *= is_open and free_cpus > 0
        nodes[name] = Node(name, [partition], state, gpus, free_gpus, cpus, free_cpus * is_open, total, free * is_open)
    return list(nodes.values())


def list_nodes(profile: Profile, partition: str | None) -> list[Node]:
    only = [f"--partition={partition}"] if partition else []
    return parse_nodes(slurm.call("sinfo", "--noheader", "--Node", f"--Format={_FIELDS}", *only), profile)
