"""Running a published optimizer on whole, plain tensors, which are dealt out among the ranks.

Each tensor has an optimizer object of its own, so no counter and no random number depends on what else its rank got.
An optimizer that couples tensors is one object, on the first rank.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oellm.errors import UserError
from oellm.models.description import ParameterInfo
from oellm.optim.dealing import Piece, Round, as_one_piece, by_expert, deal, deal_to_first_rank
from oellm.optim.groups import group_of
from oellm.optim.instance import Instance, keeping_generators
from oellm.optim.probe import Findings
from oellm.optim.published import Member, Published
from oellm.optim.settings import OptimizerSettings, is_stack, whole_size
from oellm.parallel.replicas import Replicas
from oellm.weights.dcp_files import DcpFiles


class WholeOptimizer:
    """All ranks of a pipeline stage call its methods together."""

    def __init__(
        self,
        published: Published,
        findings: Findings,
        parameters: Mapping[str, Tensor],
        described: Mapping[str, ParameterInfo],
        settings: OptimizerSettings,
        replicas: Replicas,
    ) -> None:
        self.parameters = parameters
        self.has_average = findings.has_average
        self._published = published
        self._is_coupled = findings.is_coupled
        self._settings = settings
        self._device = next(iter(parameters.values())).device

        self._parameter_names: dict[Piece, str] = {}
        for name, parameter in parameters.items():
            if is_stack(described[name]):
                self._parameter_names.update(dict.fromkeys(by_expert(name, parameter, replicas), name))
            else:
                self._parameter_names[as_one_piece(name, parameter, replicas)] = name
        pieces = list(self._parameter_names)
        self._rounds = deal_to_first_rank(pieces, replicas) if self._is_coupled else deal(pieces, replicas)

        self._members: dict[Piece, Member] = {}  # Of the pieces that this rank owns.
        for piece, name in self._parameter_names.items():
            if (piece.owner_replica, piece.owner_position) == (replicas.index, replicas.position):
                info = described[name]
                weight = nn.Parameter(torch.empty(whole_size(info), dtype=torch.float32, device=self._device))
                self._members[piece] = Member(piece.name, weight, info.role, group_of(name, info, settings))

    @functools.cached_property
    def _instances(self) -> dict[Piece, Instance]:
        """Each owned piece's optimizer. They are built at the first use, when the model has its weights."""
        for round_ in self._rounds:
            self._fetch_weights(round_)
        build = functools.partial(Instance, published=self._published, lr=self._settings.lr, seed=self._settings.seed)
        with keeping_generators(self._device):
            if self._is_coupled and self._members:
                shared = build(self._published.choice.table, members=list(self._members.values()))
                return dict.fromkeys(self._members, shared)
            return {piece: build(piece.name, members=[member]) for piece, member in self._members.items()}

    def step(self, lr: float) -> None:
        instances = self._instances
        with keeping_generators(self._device):
            for round_ in map(Round.with_gradients, self._rounds):
                weights = self._fetch_weights(round_)
                for piece, gradient in self._gather(round_, Piece.gradient_part).items():
                    # A copy, since many optimizers overwrite their gradients.
                    weights[piece].grad = torch.empty_like(weights[piece]).copy_(gradient.view_as(weights[piece]))
                for instance in dict.fromkeys(instances[piece] for piece in weights):
                    instance.step(lr)
                self._scatter(round_, weights, self.parameters)

    def averages(self) -> dict[str, Tensor]:
        """A schedule-free optimizer's averaged weights, each sharded like its parameter."""
        instances = self._instances
        averages = {name: torch.empty_like(parameter) for name, parameter in self.parameters.items()}
        for round_ in self._rounds:
            own = self._fetch_weights(round_)
            by_name = {}
            for instance in dict.fromkeys(instances[piece] for piece in own):
                by_name.update(instance.averages())
            self._scatter(round_, {piece: by_name[piece.name] for piece in own}, averages)
        return averages

    @torch.no_grad()
    def _fetch_weights(self, round_: Round) -> dict[Piece, Tensor]:
        """The model's weights are the true ones: a constraint or a layer may have changed them since the last step."""
        weights = {}
        for piece, whole in self._gather(round_, lambda piece: piece.part_of(piece.parameter)).items():
            weights[piece] = self._members[piece].weight
            weights[piece].view(piece.size).copy_(whole)
        return weights

    def _gather(self, round_: Round, part_of: Callable[[Piece], Tensor]) -> dict[Piece, Tensor]:
        return round_.gather({piece: part_of(piece) for piece in round_.pieces if round_.is_in_this_replica(piece)})

    @torch.no_grad()
    def _scatter(self, round_: Round, wholes: Mapping[Piece, Tensor], targets: Mapping[str, Tensor]) -> None:
        results = {piece: whole.view(piece.size) for piece, whole in wholes.items()}
        for piece, part in round_.scatter(results, torch.float32):
            piece.part_of(targets[self._parameter_names[piece]]).copy_(part)

    def state_by_parameter(self) -> dict[str, dict[str, Any]]:
        """The state of the pieces that this rank owns. An expert's entries end with its number, as in `z[3]`."""
        states: dict[str, dict[str, Any]] = {}
        for piece, instance in self._instances.items():
            name = self._parameter_names[piece]
            for entry, value in instance.optimizer.state.get(self._members[piece].weight, {}).items():
                states.setdefault(name, {})[f"{entry}{piece.name.removeprefix(name)}"] = value
        return states

    def entries(self) -> dict[str, Any]:
        """This rank's entries of a checkpoint. Their keys name tensors and no ranks, so any dealing can load them."""
        entries = {}
        for instance in dict.fromkeys(self._instances.values()):
            entries.update(instance.entries())
        return entries

    def load(self, files: DcpFiles) -> None:
        instances = {instance.layout_key: instance for instance in self._instances.values()}
        if missing := sorted(instances.keys() - files.entries.keys()):
            raise UserError(
                f"The checkpoint lacks {missing[0]}: a parameter's role or the package of "
                f"{self._published.choice.name} has changed. Restore it, or start a new run with "
                "checkpoint.initial_load_model_only = true."
            )
        layouts: dict[str, Any] = dict.fromkeys(instances)
        files.load(layouts, together=False)
        records = {each: each.stored_record(layouts[key], files.entries) for key, each in instances.items()}
        files.load({key: each for record in records.values() for key, each in record.tensors.items()}, together=False)
        for instance, record in records.items():
            instance.restore(record)
