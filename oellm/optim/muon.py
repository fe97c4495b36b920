"""Muon on sharded weights. It orthogonalizes whole matrices: doing that to each shard would be another optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oellm.optim.dealing import Piece, Round, as_one_piece, by_shard, deal
from oellm.parallel.replicas import Replicas

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients, as in `torch.optim.Muon`.


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iterations on the last two axes, after which every singular value is near 1."""
    a, b, c = _NEWTON_SCHULZ
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices  # The Gram matrix of the shorter side is cheaper.
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if is_tall else x


class Muon(torch.optim.Optimizer):
    """Muon for matrices and stacks of matrices, as plain tensors or DTensors.

    Updates are scaled to AdamW's size (Liu et al., 2025), so both share one learning rate and one weight decay.
    """

    found_inf: Tensor  # Set it before each step. As for fused AdamW, a step changes nothing where it is 1.

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, ns_steps: int, dtype: torch.dtype, replicas: Replicas
    ) -> None:
        super().__init__(groups, {})
        self._momentum = momentum
        self._ns_steps = ns_steps
        self._dtype = dtype
        pieces = []
        for group in self.param_groups:
            for name, parameter in zip(group["names"], group["params"]):
                if parameter.ndim > 2:
                    pieces += by_shard(name, parameter, replicas)
                else:
                    pieces.append(as_one_piece(name, parameter, replicas))
        self._rounds = deal(pieces, replicas)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        rates = {}
        for group in self.param_groups:
            lr = group["lr"] * (1 - self.found_inf)
            rates.update(dict.fromkeys(group["params"], _Rates(lr, kept=1 - lr * group["weight_decay"])))
        for round_ in self._rounds:
            for piece, update in self._updates(round_.with_gradients()):
                rate = rates[piece.parameter]
                scale = 0.2 * math.sqrt(max(piece.size[-2:]))
                piece.part_of(piece.parameter).mul_(rate.kept).addcmul_(update.float(), rate.lr, value=-scale)

    def _updates(self, round_: Round) -> Iterator[tuple[Piece, Tensor]]:
        """This rank's part of each update. The momentum stays sharded, and only the Nesterov direction is dealt out."""
        directions = {}
        for piece in round_.pieces:
            momentum = piece.part_of(self._momentum_of(piece.parameter))
            # In a skipped step the momentum stands in for the gradient, and so stays as it is.
            gradient = torch.where(self.found_inf == 0, piece.gradient_part(), momentum)
            momentum.lerp_(gradient, 1 - self._momentum)
            if round_.is_in_this_replica(piece):
                directions[piece] = gradient.lerp_(momentum, self._momentum).to(self._dtype)
        updates = {piece: orthogonalize(whole, self._ns_steps) for piece, whole in round_.gather(directions).items()}
        return round_.scatter(updates, self._dtype)

    def _momentum_of(self, parameter: Any) -> Tensor:
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter.grad)
        return state["momentum_buffer"]


@dataclass(frozen=True)
class _Rates:
    lr: Tensor
    kept: Tensor  # The share of a weight that its decay leaves.
