"""What a user has spent, and where that leaves them in the queue."""

from __future__ import annotations

import os
import re
from typing import Any

from oellm.cluster.sites.profile import Profile
from oellm.cluster.slurm import commands as slurm


def parse_spending(output: str, profile: Profile) -> dict[str, dict[str, Any]]:
    """By account. A requeued job has a line for each allocation."""
    accounts: dict[str, dict[str, Any]] = {}
    for account, partition, seconds, nodes, cpus, resources in slurm.table(output, 6):
        hours = slurm.count(seconds) / 3600
        if not hours:
            continue
        # The plain entry is the sum of the typed ones, where it is there.
        listed = re.findall(r"gres/gpu=([0-9]{1,9})", resources) or re.findall(
            r"gres/gpu:[^=,]*=([0-9]{1,9})", resources
        )
        gpus = sum(map(int, listed))
        known = profile.partitions.get(partition)
        if not listed and known and not known.shared:  # Whole nodes, whose GPUs the site does not record.
            gpus = (known.gpus_per_node or 0) * slurm.count(nodes)
        sums = accounts.setdefault(account, {"allocations": 0, "gpu_hours": 0.0, "cpu_hours": 0.0, "node_hours": 0.0})
        sums["allocations"] += 1
        for name, amount in (("gpu", gpus), ("cpu", slurm.count(cpus)), ("node", slurm.count(nodes))):
            sums[f"{name}_hours"] += amount * hours
    return accounts


def spending(profile: Profile, since: str) -> dict[str, dict[str, Any]]:
    fields = "Account,Partition,ElapsedRaw,AllocNodes,AllocCPUS,AllocTRES"
    window = [f"--starttime={since}", "--endtime=now", "--truncate"]
    options = ["--noheader", "--parsable2", "--allocations", "--duplicates", f"--user={os.getuid()}"]
    return parse_spending(slurm.call("sacct", *options, *window, f"--format={fields}"), profile)


def fair_shares() -> dict[str, float]:
    """By account, from 0 to 1. The more that is left of a share, the higher."""
    output = slurm.call("sshare", "--noheader", "--parsable2", "--Users", "--format=Account,FairShare")
    return {account: float(share) for account, share in slurm.table(output, 2) if re.fullmatch(r"[01]\.[0-9]+", share)}


def priorities() -> list[dict[str, Any]]:
    """For each of the user's waiting jobs, how many others in its partition come before it."""
    output = slurm.call("squeue", "--noheader", "--states=PENDING", "--format=%i|%P|%Q|%U|%r")
    waiting = [
        row
        for row in slurm.table(output, 5)
        if row[4] in ("Priority", "Resources", "None") or row[3] == str(os.getuid())
    ]
    return [
        {
            "job": job,
            "partition": partition,
            "priority": slurm.count(priority),
            "jobs_ahead": sum(
                other[1] == partition and slurm.count(other[2]) > slurm.count(priority) for other in waiting
            ),
        }
        for job, partition, priority, user, reason in waiting
        if user == str(os.getuid()) and reason != "Dependency"
    ]
