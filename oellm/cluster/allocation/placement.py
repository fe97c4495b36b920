"""Where a job goes, and for how long it may. The profile proposes, and Slurm, where it answers, has the last word."""

from __future__ import annotations

import getpass
import re
from collections.abc import Iterator
from dataclasses import replace

from oellm import console
from oellm.cluster.allocation.node_size import refusal_of
from oellm.cluster.allocation.resources import Request, Resources, resolve_resources
from oellm.cluster.sites.profile import Limits, Partition, Profile
from oellm.cluster.slurm import commands as slurm
from oellm.cluster.slurm.capacity import list_nodes
from oellm.cluster.slurm.durations import parse_duration
from oellm.cluster.slurm.sbatch_options import Options
from oellm.errors import UserError, suggestion

_PLACE = ("--partition", "--qos", "--reservation")


def _ask(program: str, *arguments: str, dry_run: bool) -> str | None:
    """None where there is no answer. What is asked here refines a job, so no failure may keep it from sbatch."""
    if dry_run and not slurm.seems_set_up():
        return None
    try:
        return slurm.call(program, *arguments)
    except (slurm.SlurmUnavailableError, slurm.RefusedError):
        return None


def with_partition(profile: Profile, name: str | None, dry_run: bool) -> Profile:
    """A partition that the profile does not list is added, with the size that Slurm reports."""
    if not name or not profile.partitions or name in profile.partitions:
        return profile
    answer = _ask("sinfo", "--noheader", "--all", "--format=%R", dry_run=dry_run)
    known = (answer or "").split()
    if set(name.split(",")) <= set(known):
        nodes = list_nodes(profile, name)
        gpus = min((node.gpus for node in nodes), default=0) if profile.asks_for_gpus else None
        partition = Partition(name=name, gpus_per_node=gpus)
    elif set(known) & set(profile.partitions) or suggestion(name, profile.partitions, cutoff=0.85):
        names = list(dict.fromkeys([*profile.partitions, *known]))
        raise UserError(f"{profile.name} has no partition {name}, only {', '.join(names)}.{suggestion(name, names)}")
    else:
        console.warn(f"The profile {profile.name} has no partition {name}, and its Slurm cannot be asked from here.")
        partition = Partition(name=name)
    return replace(profile, partitions={**profile.partitions, name: partition})


def with_qos(profile: Profile, name: str | None, dry_run: bool) -> Profile:
    """Likewise for a QOS, whose limits sbatch checks."""
    if not name or not profile.qos or name in profile.qos:
        return profile
    known = (_ask("sacctmgr", "-nP", "show", "qos", "format=Name", dry_run=dry_run) or "").split()
    if name not in known and (hint := suggestion(name, profile.qos, cutoff=0.9)):
        raise UserError(f"{profile.name} has no QOS {name}.{hint}")
    return replace(profile, qos={**profile.qos, name: Limits()})


def choose_place(profile: Profile, request: Request, needs_gpus: bool, dry_run: bool, more: Options) -> Request:
    """The request with its partition and QOS: the first choice that Slurm takes, with `more` options.

    A project may have no budget on the CPU partition, or another QOS than most.
    """
    choices, mistakes = [], []
    for choice in _choices(profile, request, needs_gpus):
        try:
            choices.append((choice, resolve_resources(profile, choice)))
        except UserError as error:
            mistakes.append(error)
    if not choices:
        raise mistakes[0]
    if len(choices) == 1 or (dry_run and not slurm.seems_set_up()):
        return choices[0][0]
    first, refusals = choices[0][1].partition.name, list[str]()
    for choice, resources in choices:
        try:
            refusal = refusal_of(profile, {**resources.options, "--time": "10", **more})
        except slurm.SlurmUnavailableError:
            break
        if not refusal:
            if resources.partition.name != first:
                console.warn(f"The job goes to {resources.partition.name}, not to {first}. {refusals[0]}")
            return choice
        refusals.append(refusal)
    # While nodes are down Slurm foresees no start for any choice, and would still queue one with the right QOS.
    permitted = (choice for (choice, _), refusal in zip(choices, refusals) if "qos" not in refusal.lower())
    return next(permitted, choices[0][0])


def _choices(profile: Profile, request: Request, needs_gpus: bool) -> Iterator[Request]:
    partitions = [profile.partition(request.partition)]
    asks_for_gpus = request.gpus_per_node or "--gres" in request.passed_on
    if not (request.partition or needs_gpus or asks_for_gpus) and (for_cpus := profile.cpu_partition()):
        # The user's own QOS is most likely one of the usual partition.
        partitions.insert(1 if request.qos and request.qos not in for_cpus.default_qos else 0, for_cpus)
    for partition in partitions:
        for qos in [request.qos] if request.qos or not partition.default_qos else partition.default_qos:
            yield replace(request, partition=partition.name or None, qos=qos)


def within_slurms_limits(resources: Resources, dry_run: bool) -> Resources:
    """Slurm may accept a job that asks for too long, and then never start it."""
    if resources.is_time_given:
        return resources
    limits = [limit for limit in (resources.seconds, *_time_limits(resources, dry_run)) if limit]
    return resources.lasting(min(limits)) if limits else resources


def _time_limits(resources: Resources, dry_run: bool) -> list[int | None]:
    shown = _ask("scontrol", "--oneliner", "--all", "show", "partition", dry_run=dry_run) or ""
    names = (resources.options.get("--partition") or "").split(",")
    partitions = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in shown.splitlines()]
    partitions = [p for p in partitions if p.get("PartitionName") in names or (names == [""] and _is_default(p))]
    if not partitions:
        return []
    user, account = f"user={getpass.getuser()}", (resources.options.get("--account") or "").lower()
    answer = _ask("sacctmgr", "-nP", "show", "assoc", user, "format=Account,DefaultQOS,MaxWall", dry_run=dry_run)
    accounts = [row for row in slurm.table(answer or "", 3) if account in ("", row[0])]
    answer = _ask("sacctmgr", "-nP", "show", "qos", "format=Name,MaxWall,Flags", dry_run=dry_run)
    qos = {name: (wall, flags) for name, wall, flags in slurm.table(answer or "", 3)}

    asked = resources.options.get("--qos")
    own = [asked] if asked else [default or "normal" for _, default, _ in accounts] or ["normal"]
    walls = [qos[name][0] for name in own if name in qos]
    flags = qos[asked][1] if asked in qos else ""
    if not any(walls):
        walls += [wall for _, _, wall in accounts]
    if "OverPartQOS" not in flags:
        walls += [qos[partition["QoS"]][0] for partition in partitions if partition.get("QoS") in qos]
    if "PartitionTimeLimit" not in flags:
        walls += [partition.get("MaxTime", "") for partition in partitions]
    return list(map(parse_duration, walls))


def _is_default(partition: dict[str, str]) -> bool:
    return partition.get("Default") == "YES"


def with_room_in_the_queue(resources: Resources, dry_run: bool) -> Resources:
    """The user's other jobs count towards the site's limit too."""
    if not resources.max_jobs:
        return resources
    place = [f"{name}={resources.options[name]}" for name in _PLACE if resources.options.get(name)]
    answer = _ask(
        "squeue", "--noheader", "--array", f"--user={getpass.getuser()}", "--format=%i", *place, dry_run=dry_run
    )
    return replace(resources, queued_jobs=len((answer or "").split()))
