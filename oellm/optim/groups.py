"""Which learning rate and weight decay each parameter gets, by its name. Torch-free."""

from __future__ import annotations

from fnmatch import fnmatchcase

from oellm.config.job import Job
from oellm.models.shape import Sizes, is_expert

EMBEDDING = "tok_embeddings.weight"


def _is_vector(name: str, size: tuple[int, ...]) -> bool:
    return len(size) < 2 or ".qk_norm." in name  # QKNormPlus has one vector for each head.


def suits_muon(name: str, size: tuple[int, ...]) -> bool:
    """The hidden matrices. A row of a router or a gate stands for one expert or head, as an embedding's for a token."""
    is_matrix = len(size) == 2 and not _is_vector(name, size) and ".router." not in name and ".attn_gate." not in name
    return is_expert(name) or (name.startswith("layers.") and is_matrix)


def settings_of(job: Job, name: str, size: tuple[int, ...]) -> tuple[float, float]:
    """The factor on the rate, and the weight decay. Later groups beat earlier ones."""
    is_spared = (name == EMBEDDING and not job["optimizer.decay_embeddings"]) or (
        _is_vector(name, size) and not job["optimizer.decay_norms"]
    )
    settings = {"lr_factor": 1.0, "weight_decay": 0.0 if is_spared else job["optimizer.weight_decay"]}
    for group in job["optimizer.groups"]:
        if any(fnmatchcase(name, pattern) for pattern in group["match"]):
            settings |= group
    return settings["lr_factor"], settings["weight_decay"]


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
