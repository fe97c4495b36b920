"""A model under test: its weights, and forward passes that record what each layer returned."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from oellm.models.block import Block
from oellm.models.decoder import Decoder, Output
from oellm.models.head import HeadLoss, cross_entropy
from oellm.models.initial_weights import Normal, fill, initial_rules

SCORED_IDS = 256  # The loss is over the first ids alone, since the logits of all would cost more than the blocks.
_DRAWN_VALUES = 1 << 18  # A larger tensor repeats so many random values.


class Fault(Exception):
    """A sentence on what is wrong with a model."""


class NotFinite(Fault):
    pass


@dataclass(frozen=True)
class Sequences:
    tokens: Tensor  # (batch, length + 1): the inputs, and one token later the labels.
    positions: Tensor | None = None  # Only under document masks.
    has_eos: bool = False  # Whether the first document ends in an EOS, which must then stay.


@dataclass(frozen=True)
class Moment:
    """When a forward pass happens."""

    step: int = 1
    is_training: bool = True
    seed: int = 0


# It is called with a module's name and its result, and returns the result to go on with.
Observer = Callable[[str, Tensor], Tensor]


@dataclass
class _Pass:
    observe: Observer
    running: list[str] = field(default_factory=list)  # The watched modules that have been entered and not left.
    misfit: str | None = None  # The first result of another shape than its input.


class Probe:
    def __init__(self, model: Decoder, device: torch.device, dtype: torch.dtype) -> None:
        """`model` is on the meta device. It gets its initial weights on `device`."""
        self.model = model
        self.device = device
        self.dtype = dtype
        self._initial = _materialize(model, device, dtype)
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self._calls = _TorchCalls(model.step)
        self._pass = _Pass(_unchanged)
        model.output.loss_function = _loss_of_first_ids

        # A plain block adds its layers' results to the residual stream. Another may hand them other sequences.
        self.layers_of_plain_blocks: set[str] = set()
        self.watched = dict(model.named_children())
        del self.watched["layers"], self.watched["output"]
        for number, block in model.layers.items():
            self.watched[f"layers.{number}"] = block
            layers = {f"layers.{number}.{name}": layer for name, layer in _layers_of(block).items()}
            self.watched |= layers
            if type(block) is Block:
                self.layers_of_plain_blocks |= layers.keys()
        for name, module in self.watched.items():
            module.register_forward_pre_hook(functools.partial(self._enter, name), prepend=True)
            module.register_forward_hook(functools.partial(self._leave, name))

    @property
    def reads_step(self) -> bool:
        """Whether any pass so far has used `context.step`."""
        return self._calls.has_read_step

    def title(self, name: str) -> str:
        """How a message names a module."""
        return f"{name} ({type(self.model.get_submodule(name)).__name__})"

    def explain_failure(self) -> str:
        """A sentence on where the last pass was when it raised an error."""
        if self._pass.misfit:
            return self._pass.misfit
        if self._pass.running:
            return f"{self.title(self._pass.running[-1])} fails."
        return "The model fails."

    @torch.no_grad()
    def perturb(self, strength: float) -> None:
        """Move each trainable weight from its initial value towards a middling one, as training might.

        That opens branches that start at zero and gates that start shut. Signs stay, and so do values within (0, 1).
        """
        generator = torch.Generator().manual_seed(0)
        moved: dict[int, Tensor] = {}
        for parameter, initial in self._initial.items():
            if not parameter.requires_grad or not parameter.is_floating_point():
                continue
            if id(initial) not in moved:
                moved[id(initial)] = _moved(initial, strength, generator)
            parameter.data = moved[id(initial)]

    def run(self, sequences: Sequences, moment: Moment, observe: Observer | None = None) -> Output:
        """A forward pass with labels. It starts from the same buffers and random numbers as any other at `moment`."""
        tokens = sequences.tokens.to(self.device)
        positions = None if sequences.positions is None else sequences.positions.to(self.device)
        with self.at(moment, observe):
            return self.model(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous(), positions)

    @contextlib.contextmanager
    def at(self, moment: Moment, observe: Observer | None = None) -> Iterator[None]:
        with torch.no_grad():
            for name, buffer in self._buffers.items():
                self.model.get_buffer(name).data = buffer.clone()
        self.model.step.fill_(moment.step)
        self.model.train(moment.is_training)
        torch.manual_seed(moment.seed)
        np.random.seed(moment.seed)
        random.seed(moment.seed)
        self._pass = _Pass(observe or _unchanged)
        with self._calls:
            yield

    def require_finite(self, name: str, result: Tensor) -> Tensor:
        """An `Observer`."""
        if not result.isfinite().all():
            raise NotFinite(f"{self.title(name)} returns values that are not finite.")
        return result

    def _enter(self, name: str, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self._pass.running.append(name)

    def _leave(self, name: str, module: nn.Module, arguments: tuple[Any, ...], result: Any) -> Any:
        if name.startswith("layers.") and arguments and isinstance(arguments[0], Tensor):
            self._check_shape(name, arguments[0], result)
        self._pass.running.pop()
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        return self._pass.observe(name, result)

    def _check_shape(self, name: str, x: Tensor, result: Any) -> None:
        if isinstance(result, Tensor) and result.shape == x.shape:
            return
        found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        misfit = f"{self.title(name)} returns {found} for an input of {list(x.shape)}. It must keep the shape."
        if name in self.layers_of_plain_blocks:  # Even a shape that the residual sum would broadcast is wrong.
            raise Fault(misfit)
        self._pass.misfit = self._pass.misfit or misfit


def _unchanged(name: str, result: Tensor) -> Tensor:
    return result


def _layers_of(block: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in block.named_children() if name in ("attention", "feed_forward", "moe")}


def _loss_of_first_ids(hidden: Tensor, weight: Tensor, labels: Tensor, training: bool) -> HeadLoss:
    return cross_entropy(hidden, weight[:SCORED_IDS], labels % SCORED_IDS, training)


class _TorchCalls(TorchFunctionMode):
    """Notices when the step is read, and turns dropout off.

    Inside an expert, which numbers a token draws would depend on how many other tokens the expert gets.
    """

    def __init__(self, step: Tensor) -> None:
        super().__init__()
        self._step = step
        self.has_read_step = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(argument is self._step for argument in (*args, *kwargs.values())):
            self.has_read_step = True
        if function is functional.dropout:
            return args[0]
        return function(*args, **kwargs)


@torch.no_grad()
def _materialize(model: Decoder, device: torch.device, dtype: torch.dtype) -> dict[nn.Parameter, Tensor]:
    """Give the model its initial weights, and return them. Large random matrices of one size share their memory."""
    rules = initial_rules(model, model.shape)
    model.to_empty(device=device).prepare_for_weights()  # Memory that is never written to costs nothing.
    generator = torch.Generator().manual_seed(0)
    shared: dict[torch.Size, Tensor] = {}
    for name, parameter in model.named_parameters():
        rule = rules[name]
        if isinstance(rule, Normal) and parameter.numel() > _DRAWN_VALUES:
            if parameter.shape not in shared:
                values = rule.std * torch.randn(_DRAWN_VALUES, generator=generator)
                shared[parameter.shape] = _repeated(values, parameter.shape).to(device, dtype)
            parameter.data = shared[parameter.shape]
            continue
        fill(parameter, rule, 0, name)
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    by_address = {parameter.data_ptr(): parameter.data for parameter in model.parameters()}
    return {parameter: by_address[parameter.data_ptr()] for parameter in model.parameters() if parameter.numel()}


def _moved(initial: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    if not strength:
        return initial
    values = initial.flatten()[:_DRAWN_VALUES].float().cpu()
    size = 0.5
    signs = torch.ones_like(values)  # A gate that starts at zero may pass through a ReLU or a root.
    if initial.ndim > 1 and initial.shape[-1] < initial.numel():  # A matrix, which should keep its input's scale.
        size = min(size, initial.shape[-1] ** -0.5)
        signs = torch.randn(len(values), generator=generator).sign()
    signs = torch.where(values == 0, signs, values.sign())
    middling = signs * size * (0.5 + torch.rand(len(values), generator=generator))
    return _repeated(values.lerp(middling, strength), initial.shape).to(initial)


def _repeated(values: Tensor, size: torch.Size) -> Tensor:
    """With one value less in each repeat, rows do not repeat too."""
    if len(values) == size.numel():
        return values.view(size)
    period = values[1:]
    return period.repeat(size.numel() // len(period) + 1)[: size.numel()].view(size)
