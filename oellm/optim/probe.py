"""Finding out how a published optimizer behaves, from a few steps on tiny tensors."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata

from oellm.errors import first_line, suggestion
from oellm.models.description import Role
from oellm.optim.groups import Group
from oellm.optim.instance import Instance, has_average, keeping_generators
from oellm.optim.published import Member, Published
from oellm.optim.settings import Choice, OptimizerError
from oellm.optim.state_records import Record, UnsavableError

_STEPS = 8  # Some optimizers leave the weights alone in their first five.
_LR = 0.01
_GROUP = Group(lr_factor=1.0, weight_decay=0.1)
_ADAMS_TENSORS = 2


class StepError(OptimizerError):
    """The optimizer's step fails on this device."""


@dataclass(frozen=True)
class Findings:
    is_coupled: bool  # A tensor's update depends on other tensors, so one object must see them all.
    has_average: bool


@dataclass(frozen=True)
class _Trial:
    """How one run of the probe differs from the first."""

    seed: int = 0
    lr_factor: float = 1.0  # Of the schedule. The constructor's learning rate stays.
    alone: int | None = None  # The only tensor that the optimizer gets.
    others_differ_for: int | None = None  # All tensors but this one get other gradients.
    resumes: bool = False


def probe(published: Published, axes: Collection[int], device: torch.device, saves: bool) -> Findings:
    """Refuse an optimizer that cannot do what the job says. `axes` has the numbers of axes among its tensors."""
    choice = published.choice
    if published.needs_closure:
        raise choice.error("needs a closure that computes the loss again, and a step computes it once.")
    # There are two of each kind, and all differ in size.
    sizes = [tuple(range(first, first + count)) for count in sorted(axes) for first in (5, 8)]
    runner = _Runner(published, sizes, device)
    with keeping_generators(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _refuse_unknown_options(runner)
        instance = runner.run(_Trial())
        outcome = _outcome(instance)
        if runner.outcome(_Trial()) != outcome:
            raise choice.error("gives other results each time. Let it draw from torch's generator, or give it a seed.")
        if runner.has_moved(instance) and runner.outcome(_Trial(lr_factor=0.5)) == outcome:
            raise choice.error(f"ignores its groups' lr in {_STEPS} trial steps, so the schedule would have no effect.")
        if saves:
            _refuse_lost_state(runner, outcome)
        return Findings(_is_coupled(runner, outcome), has_average(instance.optimizer))


def refuse_conflicts(findings: Findings, choice: Choice, constraint: str, stages: int) -> None:
    if findings.is_coupled and stages > 1:
        raise choice.error("couples its tensors, so it cannot be split into pipeline stages. Use other parallelism.")
    if findings.has_average and constraint != "none":
        raise choice.error(
            "keeps iterates of its own and averages them, so no constraint would hold for the weights that are "
            "validated and exported. Remove optimizer.constraint."
        )


def _refuse_unknown_options(runner: _Runner) -> None:
    """A constructor with **kwargs takes any name. There an option counts as known if it changes the weights."""
    published = runner.published
    choice = published.choice
    for option in choice.options:
        if option in published.arguments:
            continue
        problem = f"is no argument of {choice.name}."
        if published.takes_any_argument:
            others = {name: value for name, value in choice.options.items() if name != option}
            without = replace(runner, published=Published(replace(choice, options=others)))
            if not _have_equal_weights(runner.run(_Trial()), without.run(_Trial())):
                continue
            problem = f"is not among the named arguments of {choice.name}, and changes nothing in {_STEPS} trial steps."
        hint = suggestion(option, published.arguments) or f" Its arguments are {', '.join(published.arguments)}."
        raise OptimizerError(f"{choice.table}.options.{option}", problem + hint)


def _refuse_lost_state(runner: _Runner, outcome: dict[str, str]) -> None:
    try:
        if runner.outcome(_Trial(resumes=True)) == outcome:
            return
        problem = "continues differently after resuming, since it keeps state in objects that no checkpoint can hold"
    except UnsavableError as error:
        problem = f"keeps {error} in its state, which no checkpoint can hold"
    raise runner.published.choice.error(f"{problem}. It trains only with checkpoint.enable = false.")


def _is_coupled(runner: _Runner, outcome: dict[str, str]) -> bool:
    """Whether a tensor's update depends on other tensors. It must be the same alone as among them.

    An optimizer that draws random numbers would draw others alone. So its other tensors stay, with other gradients.
    """
    is_random = runner.outcome(_Trial(seed=1)) != outcome
    for number in range(len(runner.sizes)):
        trial = _Trial(others_differ_for=number) if is_random else _Trial(alone=number)
        if runner.outcome(trial)[str(number)] != outcome[str(number)]:
            return True
    return False


@dataclass(frozen=True)
class _Runner:
    published: Published
    sizes: Sequence[tuple[int, ...]]
    device: torch.device

    def outcome(self, trial: _Trial) -> dict[str, str]:
        return _outcome(self.run(trial))

    def has_moved(self, instance: Instance) -> bool:
        return not torch.equal(instance.weights["0"], self._first_weight(0))

    def run(self, trial: _Trial) -> Instance:
        numbers = range(len(self.sizes)) if trial.alone is None else [trial.alone]
        instance = self._build({str(number): self._first_weight(number) for number in numbers}, trial)
        for step in range(1, _STEPS + 1):
            if trial.resumes and step == _STEPS // 2:
                instance = self._resumed(instance, trial)
            for number, weight in zip(numbers, instance.weights.values()):
                weight.grad = self._draw(number, step=1) + self._draw(number, step)  # Its steps have a trend.
                if trial.others_differ_for not in (None, number):
                    weight.grad = 3 * self._draw(number, step + _STEPS)
            try:
                instance.step(_LR * trial.lr_factor)
            except Exception as error:  # A package raises anything.
                choice = self.published.choice
                problem = f'= "{choice.name}" fails in a trial step without a closure: {_described(error)}'
                raise StepError(f"{choice.table}.name", problem) from None
        return instance

    def _build(self, weights: dict[str, Tensor], trial: _Trial) -> Instance:
        members = [Member(name, nn.Parameter(weight), Role.MATRIX, _GROUP) for name, weight in weights.items()]
        try:
            return Instance("probe", self.published, members, _LR, trial.seed)
        except Exception as error:  # A package raises anything.
            raise self.published.choice.error(f"cannot be built with these settings: {_described(error)}") from None

    def _resumed(self, before: Instance, trial: _Trial) -> Instance:
        entries = copy.deepcopy(before.entries())
        after = self._build({name: weight.detach().clone() for name, weight in before.weights.items()}, trial)
        layout = entries.pop(after.layout_key)
        stored = {key: _metadata(tensor) for key, tensor in entries.items()}
        record = after.stored_record(layout, stored)
        for key, tensor in record.tensors.items():
            tensor.copy_(entries[key])
        after.restore(record)
        return after

    def _first_weight(self, number: int) -> Tensor:
        return 0.02 * self._draw(number, step=0)

    def _draw(self, number: int, step: int) -> Tensor:
        generator = torch.Generator().manual_seed(1000 * number + step)
        return torch.randn(self.sizes[number], generator=generator).to(self.device)


def _metadata(tensor: Tensor) -> TensorStorageMetadata:
    return TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, chunks=[])


def _outcome(instance: Instance) -> dict[str, str]:
    """For each tensor, a digest of its values and of the numbers that its next updates may rest on."""
    optimizer = instance.optimizer
    digests = {}
    for name, weight in instance.weights.items():
        shared = {**vars(optimizer), **optimizer.param_groups[0], "lr": None}
        numbers = {key: value for key, value in shared.items() if _is_number(value)}
        tensors = [value for value in optimizer.state.get(weight, {}).values() if isinstance(value, Tensor)]
        digests[name] = Record([weight.detach(), tensors, sorted(numbers.items())], {}).fingerprint(with_shards=False)
    return digests


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.numel() == 1)


def _have_equal_weights(one: Instance, other: Instance) -> bool:
    return all(map(torch.equal, one.weights.values(), other.weights.values()))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def state_bytes(published: Published, size: tuple[int, ...]) -> int:
    """What it keeps for a tensor of this size, from two steps without memory. Adam's, if its step reads values."""
    weight = nn.Parameter(torch.empty(size, device="meta"))
    with _trying():
        instance = Instance("probe", published, [Member("0", weight, Role.MATRIX, _GROUP)], _LR, seed=0)
        for _ in range(2):
            weight.grad = torch.empty_like(weight)
            instance.step(_LR)
        return sum(value.nbytes for value in instance.entries().values() if isinstance(value, Tensor))
    return _ADAMS_TENSORS * math.prod(size) * weight.element_size()


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    with keeping_generators(torch.device("cpu")), warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        yield
