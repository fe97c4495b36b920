"""Parameters that a plug-in adds to the weights that a run starts from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from oellm.config.job import Job
from oellm.models.description import Sizes, block_number
from oellm.models.kinds import MLPS
from oellm.models.shape import DENSE, SPARSE

MLP_TYPES = "model.mlp_layer_types"


def check_added_parameters(job: Job, ours: Sizes, theirs: Mapping[str, Sequence[int]], path: Path) -> list[str]:
    """Refuse a model that has no place for a stored weight. Returns the lists of what is new and what is loaded."""
    for name, size in theirs.items():
        if ours.get(name) != tuple(size):
            here = list(ours.get(name, ())) or "absent"
            problem = f"makes another model: {name} is {here} here and {list(size)} in {path}."
            if not job["job.plugin"]:
                raise job.error("model.layer_types", f"{problem} Use the layers and the plug-in of those weights.")
            raise job.error("job.plugin", f"{problem} It may add parameters, but must keep the stored ones.")
    added = [name for name in ours if name not in theirs]
    if not added:
        return []
    lists = f"These take their initial values: {_listed(added)}. These are loaded: {_listed(theirs)}."
    return [job.about("job.plugin", f"adds parameters to {path}. {lists}")]


def has_only_own_mlps_changed(job: Job, stored: Sequence[str]) -> bool:
    """Whether each block has the stored kind of MLP or one of the plug-in's. The parameters then decide."""
    default = SPARSE if job["model.moe_enabled"] else DENSE
    ours = job[MLP_TYPES] or [default]
    theirs = stored or [default]
    for number in range(job["model.n_layers"]):
        kind = ours[number % len(ours)]
        if kind in MLPS and kind != theirs[number % len(theirs)]:
            return False
    return True


def _listed(names: Iterable[str]) -> str:
    """List the names. One that several blocks have is listed once, as in layers.{1-11}.attention.mix."""
    outside = []
    blocks_by_name: dict[str, list[int]] = defaultdict(list)
    for name in names:
        number = block_number(name)
        if number is None:
            outside.append(name)
        else:
            blocks_by_name[name.split(".", 2)[2]].append(number)
    return ", ".join([*outside, *(f"layers.{_numbers(blocks)}.{name}" for name, blocks in blocks_by_name.items())])


def _numbers(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    if max(numbers) - min(numbers) + 1 == len(numbers):
        return f"{{{min(numbers)}-{max(numbers)}}}"
    return f"{{{','.join(map(str, sorted(numbers)))}}}"
