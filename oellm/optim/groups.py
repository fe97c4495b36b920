"""Which learning rate and weight decay each parameter gets, by its name. Torch-free."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from oellm.config.job import Job
from oellm.models.description import Sizes

EMBEDDING = "tok_embeddings.weight"


def _is_vector(name: str, size: tuple[int, ...]) -> bool:
    return len(size) < 2 or ".qk_norm." in name  # QKNormPlus has one vector for each head.


def suits_muon(name: str, size: tuple[int, ...]) -> bool:
    """The hidden matrices. A row of a router or a gate stands for one expert or head, as an embedding's for a token."""
    is_matrix = len(size) == 2 and not _is_vector(name, size) and ".router." not in name and ".attn_gate." not in name
    return ".moe.experts." in name or (name.startswith("layers.") and is_matrix)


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


def group_of(name: str, size: tuple[int, ...], settings: GroupSettings) -> Group:
    """A parameter's group. Of the entries of `optimizer.groups` that match it, a later one overrides an earlier one."""
    lr_factor = 1.0
    weight_decay = settings.weight_decay
    if name == EMBEDDING and not settings.decay_embeddings:
        weight_decay = 0.0
    if _is_vector(name, size) and not settings.decay_norms:
        weight_decay = 0.0
    for entry in settings.groups:
        if any(fnmatchcase(name, pattern) for pattern in entry["match"]):
            lr_factor = entry.get("lr_factor", lr_factor)
            weight_decay = entry.get("weight_decay", weight_decay)
    return Group(lr_factor, weight_decay)


def check_groups(job: Job, weights: Sizes) -> None:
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
