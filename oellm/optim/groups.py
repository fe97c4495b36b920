"""Which optimizer, learning rate and weight decay each parameter gets, by its role. Torch-free."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from oellm.config.job import Job
from oellm.models.description import ParameterInfo, Role, Sizes, block_number

_NOT_DECAYED_BY_DEFAULT = (Role.GAIN, Role.BIAS, Role.VECTOR)


@dataclass(frozen=True)
class GroupSettings:
    """The keys of `[optimizer]` that tell parameters apart."""

    weight_decay: float
    decay_norms: bool
    decay_embeddings: bool
    groups: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Group:
    """What the parameters of one optimizer group have in common."""

    lr_factor: float
    weight_decay: float


def group_of(name: str, role: Role, settings: GroupSettings) -> Group:
    """A parameter's group. Of the entries of `optimizer.groups` that match it, a later one overrides an earlier one."""
    lr_factor = 1.0
    weight_decay = settings.weight_decay
    if role is Role.EMBEDDING and not settings.decay_embeddings:
        weight_decay = 0.0
    if role in _NOT_DECAYED_BY_DEFAULT and not settings.decay_norms:
        weight_decay = 0.0
    for entry in settings.groups:
        if any(fnmatchcase(name, pattern) for pattern in entry["match"]):
            lr_factor = entry.get("lr_factor", lr_factor)
            weight_decay = entry.get("weight_decay", weight_decay)
    return Group(lr_factor, weight_decay)


def suits_muon(name: str, parameter: ParameterInfo) -> bool:
    """Whether Muon takes a parameter: the blocks' matrices and experts. AdamW takes the rest."""
    if block_number(name) is None:
        return False
    if parameter.role is Role.EXPERT:
        return len(parameter.size) >= 2
    if parameter.role in (Role.MATRIX, Role.BRANCH_OUTPUT):
        return len(parameter.size) == 2
    if parameter.role is Role.UNDECLARED:  # A guess, on which stored runs rest. New ones are refused.
        return len(parameter.size) == 2 or ".moe.experts." in name
    return False


def check_muon_roles(job: Job, parameters: Mapping[str, ParameterInfo]) -> None:
    """For a new run: refuse a parameter that Muon would take for its shape alone, such as a convolution's taps."""
    if job["optimizer.name"] != "Muon":
        return
    for name, parameter in parameters.items():
        if parameter.role is Role.UNDECLARED and suits_muon(name, parameter):
            attribute = name.rpartition(".")[2]
            role = Role.MATRIX if len(parameter.size) == 2 else Role.EXPERT
            raise job.error(
                "optimizer.name",
                f'is "Muon", and the plug-in does not say what {name} is. If it is a linear map, which Muon should '
                f'orthogonalize, declare roles = {{"{attribute}": "{role.value}"}} in its module. '
                'If not, declare it as "vector", and AdamW takes it.',
            )


def check_groups(job: Job, weights: Sizes) -> None:
    """Refuse an entry of `optimizer.groups` that would have no effect."""
    for number, group in enumerate(job["optimizer.groups"], 1):
        if not group["match"] or len(group) == 1:
            raise job.error("optimizer.groups", f"entry {number} needs a match, and lr_factor or weight_decay.")
        for pattern in group["match"]:
            if not any(fnmatchcase(name, pattern) for name in weights):
                raise job.error(
                    "optimizer.groups",
                    f'entry {number}: "{pattern}" matches no parameter. A pattern must match a whole name, '
                    f'such as {", ".join(list(weights)[:2])}; "*" stands for anything.',
                )
