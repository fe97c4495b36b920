"""Checking a job's optimizers, and settling the keys that a published one has defaults for.

Only an optimizer with a dotted name brings in torch, and only where that is installed.
"""

from __future__ import annotations

import heapq
import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from oellm.config.job import Job
from oellm.config.key import show
from oellm.config.schema import OPTIONS
from oellm.errors import LeftToImage
from oellm.models.description import ParameterInfo
from oellm.optim.groups import group_of, is_matrix
from oellm.optim.settings import (
    ADAM_KEYS,
    MAIN,
    MATRICES,
    ROUND_VALUES,
    SETTLED_KEYS,
    Choice,
    OptimizerError,
    OptimizerSettings,
    whole_size,
)
from oellm.planning.degrees import Degrees
from oellm.planning.origin.origin import Origin
from oellm.plugin_loading.trust import remember_optimizer, require_trusted_optimizer

if TYPE_CHECKING:
    from oellm.optim.published import Published

_Parameters = Mapping[str, ParameterInfo]
_FLOAT32 = 4
_WORKING_COPIES = 6  # Of the tensors in flight: the gradient, the buffers for sending, and the step's temporaries.
_SET_BY_KEYS = ("params", "lr", "weight_decay")
_MATRIX_DECAY = f"{MATRICES}.weight_decay"


@dataclass(frozen=True)
class WholeTensors:
    """What an optimizer with a dotted name needs on the fullest rank, in bytes."""

    parameter_count: int  # Of the whole model. They have no sharded state.
    kept: int  # The state, and its copy of the weights.
    working: int  # During the update.


@dataclass
class CheckedOptimizers:
    job: Job
    warnings: list[str] = field(default_factory=list)
    whole_tensors: list[WholeTensors] = field(default_factory=list)


def check_optimizers(job: Job, parameters: _Parameters, degrees: Degrees, origin: Origin) -> CheckedOptimizers:
    _check_tables(job, parameters)
    if origin.checkpoint and origin.restores_optimizer:
        _require_same_options(job, origin.checkpoint.settings)
    if job["optimizer.constraint"] in ("hyperball", "fixed_rows") and job[_MATRIX_DECAY] is None:
        job = job.with_values({_MATRIX_DECAY: 0.0})  # The norm is fixed, so decay cannot shrink the weights.

    checked = CheckedOptimizers(job)
    for choice in OptimizerSettings.of(job).choices:
        if choice.is_dotted:
            try:
                _check_published(checked, choice.table, parameters, degrees)
            except OptimizerError as error:
                raise job.error(error.key, error.problem) from None
    if all(choice.is_dotted for choice in OptimizerSettings.of(job).choices):
        checked.warnings += job.unused("optimizer.implementation", "on an optimizer with a dotted name")
    return checked


def _check_tables(job: Job, parameters: _Parameters) -> None:
    main = job["optimizer.name"]
    if job[f"{MATRICES}.name"] and main in ("Muon", "plugin"):
        problem = f'cannot stand beside optimizer.name = "{main}", which takes the matrices. Name one for the rest.'
        raise job.error(f"{MATRICES}.name", problem)
    for table in (MAIN, MATRICES):
        for option in job.section(f"{table}.options"):
            key = f"{table}.options.{option}"
            if "." not in (job[f"{table}.name"] or ""):
                raise job.error(key, f'needs a dotted {table}.name, such as "torch.optim.AdamW".')
            if option in _SET_BY_KEYS:
                raise job.error(key, f"is set by oellm. Remove it, and use {table}.lr or {table}.weight_decay.")
    if not any(is_matrix(name, parameter) for name, parameter in parameters.items()):
        for key in job.section(MATRICES):
            if job[f"{MATRICES}.{key}"] is not None:
                raise job.error(f"{MATRICES}.{key}", "has no effect, since no block has a matrix. Remove it.")


def _require_same_options(job: Job, stored: Mapping[str, object]) -> None:
    """An optimizer may copy an option into its state, where a new value would not reach it."""
    for key, value in job.values.items():
        if key.startswith(OPTIONS) and value != stored.get(key):
            raise job.error(
                key,
                f"is {show(value)}, but the optimizer's state was made with {show(stored.get(key))}. "
                "Restore it, or start a new run with checkpoint.initial_load_model_only = true.",
            )


def _check_published(checked: CheckedOptimizers, table: str, parameters: _Parameters, degrees: Degrees) -> None:
    job = checked.job
    key = f"{table}.name"
    # Importing the name runs code. Naming it oneself is consent, but a run folder or a checkpoint may be anybody's.
    if job.is_flag(key) or (job.wrote(key) and not job.source.lies_in_a_run):
        remember_optimizer(job[key])
    else:
        require_trusted_optimizer(job[key])
    if importlib.util.find_spec("torch") is None:
        _leave_to_the_image(checked, table, parameters, degrees)
        return

    import torch

    from oellm.optim import probe
    from oellm.optim.published import Published

    published = Published(_choice(job, table))
    if table == MAIN:
        job = _settle_adam_keys(job, published)
    if not published.decays:
        job = _settle_no_decay(job, table, parameters)
    checked.job = job
    published = Published(_choice(job, table))  # Again, with the keys that have just been settled.
    share = _share(job, table, parameters)
    sizes = {whole_size(parameter) for parameter in share.values()}
    try:
        findings = probe.probe(published, set(map(len, sizes)), torch.device("cpu"), job["checkpoint.enable"])
    except probe.StepError as error:
        if job["training.device"] == "cpu":
            raise
        checked.warnings.append(job.about(key, f"{error.problem} That was on a CPU. The run tries again on its GPU."))
        findings = probe.Findings(is_coupled=False, has_average=False)

    probe.refuse_conflicts(findings, published.choice, job["optimizer.constraint"], degrees.pipeline)
    ranks = degrees.ranks
    if findings.is_coupled and ranks > 1:
        problem = f'= "{job[key]}" couples its tensors, so one rank holds all their state and does all their updates.'
        checked.warnings.append(job.about(key, problem))
    state_bytes = {size: probe.state_bytes(published, size) for size in sizes}
    checked.whole_tensors.append(_count(list(share.values()), state_bytes, ranks, findings.is_coupled))


def _leave_to_the_image(checked: CheckedOptimizers, table: str, parameters: _Parameters, degrees: Degrees) -> None:
    job = checked.job
    problem = (
        f'= "{job[f"{table}.name"]}" needs torch, so only the image checks that name, its options, and whether it '
        "takes the job's betas, eps and weight decay. The memory estimate assumes a state like Adam's."
    )
    checked.warnings.append(LeftToImage(job.about(f"{table}.name", problem)))
    checked.job = job.as_planned({*(job.unsettled or ()), *filter(job.is_open, SETTLED_KEYS)})
    share = list(_share(job, table, parameters).values())
    state_bytes = {whole_size(each): 2 * _FLOAT32 * math.prod(whole_size(each)) for each in share}
    checked.whole_tensors.append(_count(share, state_bytes, degrees.ranks, is_coupled=False))


def _choice(job: Job, table: str) -> Choice:
    (choice,) = [choice for choice in OptimizerSettings.of(job).choices if choice.table == table]
    return choice


def _share(job: Job, table: str, parameters: _Parameters) -> _Parameters:
    return OptimizerSettings.of(job).share_of(_choice(job, table), parameters)


def _settle_adam_keys(job: Job, published: Published) -> Job:
    """An open key takes the package's default. One that is set must reach the constructor, or a built-in Adam."""
    choice = published.choice
    has_builtin_adam = job[f"{MATRICES}.name"] in ("AdamW", "Adam")
    for name in ADAM_KEYS:
        key = f"{MAIN}.{name}"
        argument = published.argument_for(name)
        is_only_listed = job.source.lists_every_key and not job.is_flag(key) and job[key] == job.keys[key].default
        if argument and argument not in choice.options:
            if job.is_open(key) and not has_builtin_adam:
                job = job.with_values({key: published.default_of(name)})
        elif job.wrote(key) and not is_only_listed and not has_builtin_adam:
            if argument:
                raise job.error(key, f"is overridden by {MAIN}.options.{argument}. Remove one of them.")
            raise job.error(key, f"does not reach {choice.name}, which has no such argument. Remove it.")
    return job


def _settle_no_decay(job: Job, table: str, parameters: _Parameters) -> Job:
    """For an optimizer without the argument `weight_decay`."""
    key = f"{table}.weight_decay"
    if job.is_open(key):
        if table == MAIN and job[f"{MATRICES}.name"] and job[_MATRIX_DECAY] is None:
            job = job.with_values({_MATRIX_DECAY: job[key]})  # The other optimizer keeps its decay.
        job = job.with_values({key: 0.0})
    settings = OptimizerSettings.of(job)
    for name, parameter in _share(job, table, parameters).items():
        if group_of(name, parameter, settings).weight_decay:
            culprit = next((each for each in (key, _MATRIX_DECAY) if job[each]), "optimizer.groups")
            problem = f"decays {name}, but {job[f'{table}.name']} has no argument weight_decay. Set the decay to 0."
            raise job.error(culprit, problem)
    return job


def _count(
    share: Sequence[ParameterInfo], state_bytes: Mapping[tuple[int, ...], int], ranks: int, is_coupled: bool
) -> WholeTensors:
    """Deal the tensors out as the ranks will: from the largest down, each to the rank with the fewest values."""
    sizes = []
    for parameter in share:
        size = whole_size(parameter)
        sizes += [size] * (parameter.count // math.prod(size))  # A stack of experts is one tensor for each expert.
    sizes.sort(key=math.prod, reverse=True)
    loads = [(0, 0)] * (1 if is_coupled else ranks)  # A heap, with each rank's number of values and of bytes.
    for size in sizes:
        values, kept = loads[0]
        count = math.prod(size)
        heapq.heapreplace(loads, (values + count, kept + state_bytes[size] + _FLOAT32 * count))
    in_flight = max(values for values, _ in loads)
    if not is_coupled:
        in_flight = min(in_flight, max(math.prod(sizes[0]), ROUND_VALUES))
    parameter_count = sum(parameter.count for parameter in share)
    return WholeTensors(parameter_count, max(kept for _, kept in loads), _WORKING_COPIES * _FLOAT32 * in_flight)
