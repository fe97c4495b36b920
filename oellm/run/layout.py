"""The nodes of a job and where they meet, read from Slurm's variables: the image has no `scontrol`."""

from __future__ import annotations

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from oellm.errors import UserError

LAST_NODE_VARIABLE = "OELLM_LAST_NODE"  # Its address, from the batch script. Slurm's name for it need not resolve.


@dataclass(frozen=True)
class Layout:
    """The nodes of a job, and this node's place among them."""

    allocation: str  # The same on every node, and new after a requeue.
    nodes: int = 1
    node_rank: int = 0
    address: str = "127.0.0.1"  # Of the first node.
    port: int = 0  # 0: any free one, which the first node tells the others.
    step: str = "0"  # Slurm's job step. An allocation may start several.
    last_host: str = ""  # The route to it shows which of the first node's addresses the others can reach.


def first_host(node_list: str) -> str:
    """`jwb[0021-0024,0030],jwb0100` gives `jwb0021`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def last_host(node_list: str) -> str:
    """`jwb0001,jwb[0021-0024,0030]` gives `jwb0030`."""
    return re.sub(r"\[(?:[^\]]*[-,])?(\d+)\]", r"\1", node_list).split(",")[-1]


def restart_count(environment: Mapping[str, str]) -> int:
    """How often the job was requeued. ParaStation's psslurm, at JSC, has a name of its own for it."""
    name = "SLURM_RESTART_COUNT" if environment.get("SLURM_RESTART_COUNT") else "SLURM_JOB_RESTART_COUNT"
    return _number(environment, name, 0)


def _number(environment: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(environment.get(name) or default)
    except ValueError:
        raise UserError(f'The variable {name} must be a number, not "{environment[name]}".') from None


def read_layout(environment: Mapping[str, str]) -> Layout:
    if "SLURM_JOB_ID" not in environment:
        return Layout(f"local-{uuid.uuid4().hex[:8]}")
    allocation = f"{environment['SLURM_JOB_ID']}.{restart_count(environment)}"
    nodes = _nodes_of_step(environment)
    if nodes <= 1:
        return Layout(allocation)
    node_list = environment.get("SLURM_STEP_NODELIST", "")
    address = environment.get("MASTER_ADDR") or first_host(node_list)
    if not address:
        raise UserError("Slurm did not set SLURM_STEP_NODELIST. Set MASTER_ADDR to the first node's name.")
    return Layout(
        allocation=allocation,
        nodes=nodes,
        node_rank=_number(environment, "SLURM_NODEID", 0),
        address=address,
        port=_number(environment, "MASTER_PORT", 0),
        step=environment.get("SLURM_STEP_ID", "0"),
        last_host=environment.get(LAST_NODE_VARIABLE) or last_host(node_list),
    )


def _nodes_of_step(environment: Mapping[str, str]) -> int:
    """The number of nodes that this command was started on. It must be started once on each."""
    nodes = _number(environment, "SLURM_STEP_NUM_NODES", 0)
    if not nodes:  # It was not started by srun.
        allocated = _number(environment, "SLURM_JOB_NUM_NODES", 1)
        if allocated > 1:
            raise UserError(
                f"This job has {allocated} nodes, but `train` was started on one of them only. "
                "Start it with `srun --ntasks-per-node=1`."
            )
        return 1
    tasks = _number(environment, "SLURM_STEP_NUM_TASKS", nodes)
    if tasks != nodes:
        raise UserError(
            f"srun started {tasks} tasks on {nodes} node(s). Use --ntasks-per-node=1: "
            "`train` starts a process for each GPU itself."
        )
    return nodes
