"""The nodes of a job and where they meet, read from Slurm's variables: the image has no `scontrol`."""

from __future__ import annotations

import functools
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from oellm.errors import UserError

LAST_NODE_VARIABLE = "OELLM_LAST_NODE"  # Its address, from the batch script. Slurm's name for it need not resolve.


@dataclass(frozen=True)
class Layout:
    allocation: str  # The same on every node, and new after a requeue.
    nodes: int = 1
    node_rank: int = 0
    address: str = "127.0.0.1"
    port: int = 0  # 0: any free one, which the first node tells the others.
    step: str = "0"  # Of the allocation, which may start several.
    last_host: str = ""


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

    number = functools.partial(_number, environment)
    allocation = f"{environment['SLURM_JOB_ID']}.{restart_count(environment)}"
    nodes = number("SLURM_STEP_NUM_NODES", 0)
    if not nodes and (allocated := number("SLURM_JOB_NUM_NODES", 1)) > 1:
        raise UserError(
            f"This job has {allocated} nodes, but `train` was started on one of them only. "
            "Start it with `srun --ntasks-per-node=1`."
        )
    if nodes and (tasks := number("SLURM_STEP_NUM_TASKS", nodes)) != nodes:
        raise UserError(
            f"srun started {tasks} tasks on {nodes} node(s). Use --ntasks-per-node=1: "
            "`train` starts a process for each GPU itself."
        )
    if nodes <= 1:
        return Layout(allocation)
    node_list = environment.get("SLURM_STEP_NODELIST", "")
    address = environment.get("MASTER_ADDR") or first_host(node_list)
    if not address:
        raise UserError("Slurm did not set SLURM_STEP_NODELIST. Set MASTER_ADDR to the first node's name.")
    port, step = number("MASTER_PORT", 0), environment.get("SLURM_STEP_ID", "0")
    other = environment.get(LAST_NODE_VARIABLE) or last_host(node_list)
    return Layout(allocation, nodes, number("SLURM_NODEID", 0), address, port, step, other)
