"""Settings that trade memory for speed. One that the job leaves open gets the fast value if that fits. Torch-free."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from oellm.planning.degrees import REPLICATE, SHARD, resolve_degrees
from oellm.planning.estimate import MODE, OPTION, REDUCE_ONCE, RESHARD, estimate_memory
from oellm.planning.plan import Plan

SHARE_OF_GPU = 0.85  # The rest allows for the estimate's error, since running out of memory costs an allocation.
SHARE_WITH_PLUGIN = 0.5  # Its activations and its optimiser's state are not known.
CPU_GIB = 2.0  # A node's memory says little about what a job on CPUs was given.
CHOSEN = (MODE, REPLICATE, RESHARD, REDUCE_ONCE)


class Machine(NamedTuple):
    nodes: int = 1
    gpu_memory_gib: float | None = None  # None: unknown, or no GPU.
    has_infiniband: bool = False


def choose(plan: Plan, machine: Machine) -> Plan:
    """Fills the open keys of `plan.job` in. Its device is settled. No choice changes more than the order of sums."""
    job, wishes = plan.job, _wishes(plan, machine)
    for key, thrifty in {MODE: "selective", OPTION: "2", REPLICATE: 1, REDUCE_ONCE: False}.items():
        if job[key] is None:
            job[key] = thrifty
    for key, fast in wishes:
        thrifty, job[key] = job[key], fast
        if _fits(faster := replace(plan, degrees=resolve_degrees(job, plan.ranks)), machine):
            plan = faster
        else:
            job[key] = thrifty
    return plan


def _wishes(plan: Plan, machine: Machine) -> list[tuple[str, Any]]:
    """The one that gains most comes first."""
    job, degrees = plan.job, plan.degrees
    wishes: list[tuple[str, Any]] = []
    if job[MODE] is None and job[OPTION] is None:
        wishes.append((MODE, "none"))
    if degrees.pipeline > 1:  # Its schedule keeps the weights gathered, and reduces once.
        return wishes
    on_node, left_over = divmod(degrees.shards, machine.nodes)
    is_open = job[REPLICATE] is None and job[SHARD] == -1 and machine.nodes > 1
    if is_open and not left_over and not on_node * degrees.tensor % degrees.expert:
        # Ethernet loses more by gathering weights across nodes than any network does by recomputing.
        wishes.insert(len(wishes) if machine.has_infiniband else 0, (REPLICATE, machine.nodes))
    if job[RESHARD] == "default":
        wishes.append((RESHARD, "never"))
    if job[REDUCE_ONCE] is None:
        wishes.append((REDUCE_ONCE, True))
    return wishes


def _fits(plan: Plan, machine: Machine) -> bool:
    memory = estimate_memory(plan)
    if plan.job["training.device"] == "cpu":
        return memory.tensors <= CPU_GIB
    return memory.on_gpu <= (SHARE_WITH_PLUGIN if plan.plugin else SHARE_OF_GPU) * (machine.gpu_memory_gib or 0)
