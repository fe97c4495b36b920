"""Reading the tables in which modules say what their parameters are for."""

from __future__ import annotations

from typing import Any

from torch import nn

from .description import Role
from .shape import ModelError


def collect(model: nn.Module, table: str) -> dict[str, Any]:
    """The entries of every module's table of this name, under full names. An inner module beats an outer one."""
    entries = {}
    for prefix, module in model.named_modules():
        for name, value in getattr(module, table, {}).items():
            entries[f"{prefix}.{name}".strip(".")] = value
    return entries


def roles(model: nn.Module) -> dict[str, Role]:
    """The role of each parameter: the one in its module's `roles`, or else the one that its name and place suggest."""
    declared = collect(model, "roles")
    found = {}
    for name, parameter in model.named_parameters():
        if name not in declared:
            owner = model.get_submodule(name.rpartition(".")[0])
            found[name] = _default_role(name, parameter, owner)
        elif declared[name] in list(Role):
            found[name] = Role(declared[name])
        else:
            known = ", ".join(role.value for role in Role if role is not Role.UNDECLARED)
            raise ModelError(f'The role of {name} is "{declared[name]}", which is not one of {known}.')
    return found


def _default_role(name: str, parameter: nn.Parameter, owner: nn.Module) -> Role:
    if parameter.ndim < 2 or ".qk_norm." in name:
        if name.endswith("norm.weight"):
            return Role.GAIN
        if name.endswith(".bias"):
            return Role.BIAS
        return Role.VECTOR
    if ".router." in name or ".attn_gate." in name:
        return Role.GATE
    if name.endswith(("wo.weight", "w2.weight")):
        return Role.BRANCH_OUTPUT
    if isinstance(owner, nn.Linear):
        return Role.MATRIX
    if isinstance(owner, nn.Conv1d):
        return Role.CONVOLUTION
    return Role.UNDECLARED
