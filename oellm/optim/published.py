"""A `torch.optim.Optimizer` that a job names by its dotted name: importing it, and calling its constructor."""

from __future__ import annotations

import importlib
import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from oellm.config.key import NONE
from oellm.errors import first_line, suggestion
from oellm.models.description import Role
from oellm.optim.groups import VECTOR_ROLES, Group
from oellm.optim.settings import MATRICES, Choice

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Member:
    """A whole, plain tensor, with what decides its parameter group."""

    name: str
    weight: Tensor
    role: Role
    group: Group


class Published:
    """The optimizer class that a `Choice` names. `arguments` has its constructor's named arguments and defaults."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self._class = _import(choice)
        self.arguments = _named_arguments(self._class)
        self.takes_any_argument = _has_kwargs(self._class)

    @property
    def needs_closure(self) -> bool:
        closure = inspect.signature(self._class.step).parameters.get("closure")
        return closure is not None and closure.default is inspect.Parameter.empty

    @property
    def decays(self) -> bool:
        return "weight_decay" in self.arguments

    def argument_for(self, key: str) -> str | None:
        """The constructor's argument that takes `beta1`, `beta2` or `eps`."""
        if isinstance(self.arguments.get(key), float):
            return key
        if key != "eps" and _are_betas(self.arguments.get("betas")):
            return "betas"
        return None

    def default_of(self, key: str) -> float:
        """The package's own value for a key that has an argument."""
        if self.argument_for(key) == "betas":
            return self.arguments["betas"][("beta1", "beta2").index(key)]
        return self.arguments[key]

    def build(self, members: Sequence[Member], lr: float) -> Optimizer:
        """`lr` is the schedule's peak."""
        groups = self._groups(members, lr)
        arguments = self._adam_arguments()
        for name in ("lr", "weight_decay"):
            if name in self.arguments:
                arguments[name] = groups[0][name]
        for name, value in self.choice.options.items():
            arguments[name] = _as_python(value)
        return self._class(groups, **arguments)

    def _adam_arguments(self) -> dict[str, Any]:
        keys = self.choice.adam_keys
        arguments: dict[str, Any] = {key: value for key, value in keys.items() if self.argument_for(key) == key}
        if keys and self.argument_for("beta1") == "betas":
            arguments["betas"] = (keys["beta1"], keys["beta2"], *self.arguments["betas"][2:])
        return arguments

    def _groups(self, members: Sequence[Member], lr: float) -> list[dict[str, Any]]:
        alike = defaultdict(list)
        for member in members:
            alike[member.group, self._is_regularized(member.role)].append(member.weight)
        groups = []
        for (group, is_regularized), weights in alike.items():
            entries = {"params": weights, "lr": lr * group.lr_factor, "lr_factor": group.lr_factor}
            entries["regularize"] = is_regularized  # Without this mark, AdamCPR would be plain Adam.
            if self.choice.table == MATRICES:
                entries["use_muon"] = True  # pytorch_optimizer's variants of Muon ask for this mark.
            if self.decays:
                entries["weight_decay"] = group.weight_decay
            groups.append(entries)
        return groups

    def _is_regularized(self, role: Role) -> bool:
        if role is Role.EMBEDDING:
            return bool(self.choice.options.get("reg_embedding"))
        return role not in VECTOR_ROLES


def _import(choice: Choice) -> type[Optimizer]:
    module_name, _, class_name = choice.name.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise choice.error(
            f"needs the module {error.name}, which is not installed. "
            "Check the spelling, or add its package to the image with `oellm build --with`."
        ) from None
    except Exception as error:  # Importing raises anything.
        raise choice.error(f"cannot be imported: {type(error).__name__}: {first_line(error)}") from None
    found = getattr(module, class_name, None)
    if not _is_optimizer_class(found):
        known = [name for name, value in vars(module).items() if _is_optimizer_class(value)]
        raise choice.error(f"is no torch.optim.Optimizer of {module_name}.{suggestion(class_name, known)}")
    return found  # type: ignore[return-value]


def _is_optimizer_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Optimizer)


def _named_arguments(kind: type) -> dict[str, Any]:
    """A constructor with **kwargs may pass them on, so then the arguments of its base classes count too."""
    arguments: dict[str, Any] = {}
    for base in kind.__mro__[: kind.__mro__.index(Optimizer)]:
        after_params = list(inspect.signature(base).parameters.values())[1:]
        arguments = {each.name: each.default for each in after_params if each.kind in _NAMED} | arguments
        if not _has_kwargs(base):
            break
    return arguments


def _has_kwargs(kind: type) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(kind).parameters.values())


def _are_betas(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) >= 2 and all(isinstance(beta, float) for beta in value)


def _as_python(value: Any) -> Any:
    """TOML has neither None nor tuples, and constructors ask for both."""
    if value == NONE:
        return None
    if isinstance(value, list):
        return tuple(_as_python(item) for item in value)
    return value
