"""What a user has spent, and where that leaves them in the queue."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

from oellm.cluster.sites.profile import Partition, Profile
from oellm.cluster.slurm import commands as slurm


def parse_spending(output: str, profile: Profile) -> dict[str, dict[str, Any]]:
    """Sum up sacct's lines by account. A requeued job has a line for each allocation."""
    accounts: dict[str, dict[str, Any]] = {}
    for account, partition, seconds, nodes, cpus, resources in slurm.table(output, 6):
        hours = slurm.count(seconds) / 3600
        if not hours:
            continue
        sums = accounts.setdefault(account, {"allocations": 0, "gpu_hours": 0.0, "cpu_hours": 0.0, "node_hours": 0.0})
        sums["allocations"] += 1
        sums["gpu_hours"] += hours * _gpus(resources, profile.partitions.get(partition), slurm.count(nodes))
        sums["cpu_hours"] += hours * slurm.count(cpus)
        sums["node_hours"] += hours * slurm.count(nodes)
    return accounts


def _gpus(resources: str, partition: Partition | None, nodes: int) -> int:
    """Count the GPUs in an allocation's AllocTRES."""
    listed = re.findall(r"gres/gpu=([0-9]{1,9})", resources)  # Where it is there, it is the sum of the typed entries.
    if not listed:
        listed = re.findall(r"gres/gpu:[^=,]*=([0-9]{1,9})", resources)
    if not listed and partition and not partition.shared:  # Whole nodes, whose GPUs the site does not record.
        return (partition.gpus_per_node or 0) * nodes
    return sum(map(int, listed))


def spending(profile: Profile, since: str) -> dict[str, dict[str, Any]]:
    fields = "Account,Partition,ElapsedRaw,AllocNodes,AllocCPUS,AllocTRES"
    window = [f"--starttime={since}", "--endtime=now", "--truncate"]
    options = ["--noheader", "--parsable2", "--allocations", "--duplicates", f"--user={os.getuid()}"]
    return parse_spending(slurm.call("sacct", *options, *window, f"--format={fields}"), profile)


def fair_shares() -> dict[str, float]:
    """Give each account's fair share, from 0 to 1. The more that is left of a share, the higher it is."""
    output = slurm.call("sshare", "--noheader", "--parsable2", "--Users", "--format=Account,FairShare")
    return {account: float(share) for account, share in slurm.table(output, 2) if re.fullmatch(r"[01]\.[0-9]+", share)}


@dataclass(frozen=True)
class _Waiting:
    id: str
    partition: str
    priority: int
    is_own: bool
    reason: str


def priorities() -> list[dict[str, Any]]:
    """Tell for each of the user's waiting jobs how many others in its partition come before it."""
    output = slurm.call("squeue", "--noheader", "--states=PENDING", "--format=%i|%P|%Q|%U|%r")
    waiting = [
        _Waiting(job, partition, slurm.count(priority), user == str(os.getuid()), reason)
        for job, partition, priority, user, reason in slurm.table(output, 5)
    ]
    rivals = [job for job in waiting if job.is_own or job.reason in ("Priority", "Resources", "None")]
    return [
        {
            "job": job.id,
            "partition": job.partition,
            "priority": job.priority,
            "jobs_ahead": sum(rival.partition == job.partition and rival.priority > job.priority for rival in rivals),
        }
        for job in waiting
        if job.is_own and job.reason != "Dependency"
    ]
