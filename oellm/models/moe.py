"""A mixture of experts: our router around TorchTitan's experts, which its expert parallelism knows how to split.

The layer keeps no statistics. It returns them, so that a recomputed or an evaluated pass counts for nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from oellm.models.feed_forward import FeedForward
from oellm.models.shape import Shape
from oellm.parallel.shards import gather_sequence, scatter_sequence
from oellm.parallel.titan.api import GroupedExperts


class Routing(NamedTuple):
    """Sums over the targets that this rank holds of each row. Both are (rows, experts)."""

    choices: Tensor
    affinity: Tensor  # The router's scores, which sum to 1 for each token.

    def balance_loss(self, top_k: int, mesh: DeviceMesh | None) -> Tensor:
        """For each row, its targets times experts * sum(share of choices * mean affinity), which is 1 when even.

        Under tensor parallelism this is the rank's part of it.
        """
        choices = self.choices
        if mesh is not None:
            dist.all_reduce(choices := choices.clone(), group=mesh.get_group())
        shares = choices / choices.sum(dim=1, keepdim=True).clamp(min=top_k)
        return choices.shape[1] * (shares * self.affinity).sum(dim=1)


class Router(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.gate = nn.Linear(shape.dim, shape.moe_num_experts, bias=False)
        self.tensor_parallel = {"gate": "copied"}

    def forward(self, x: Tensor, is_target: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Routing]:
        """Each token's weights and experts, both (rows, length, top_k)."""
        shape, logits = self.shape, self.gate(x).float()
        scores = logits.softmax(dim=-1) if shape.moe_score_func == "softmax" else logits.sigmoid()
        chosen = (scores if bias is None else scores + bias).topk(shape.moe_top_k, dim=-1).indices
        weights = scores.gather(-1, chosen)
        if shape.moe_route_norm:
            weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
        counted = is_target[..., None]
        choices = torch.zeros_like(scores).scatter(-1, chosen, 1.0) * counted
        affinity = scores / (scores.sum(dim=-1, keepdim=True) + 1e-20) * counted
        return weights * shape.moe_route_scale, chosen, Routing(choices.sum(dim=1), affinity.sum(dim=1))


class MoE(nn.Module):
    expert_bias: Tensor | None

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.router = Router(shape)
        self.experts = GroupedExperts(shape.dim, shape.moe_inter_dim, shape.moe_num_experts, use_grouped_mm=False)
        shared_width = shape.moe_inter_dim * shape.moe_num_shared_experts
        self.shared_experts = FeedForward(shape.dim, shared_width) if shared_width else None
        self.tensor_parallel = {"shared_experts": "copied"} if shared_width else {}
        self.width_mesh: DeviceMesh | None = None  # Set where ranks split each expert's width.
        self.register_buffer("expert_bias", torch.empty(shape.moe_num_experts) if shape.moe_bias_rate else None)

    def init_buffers(self) -> None:
        if self.expert_bias is not None:
            self.expert_bias.zero_()

    def forward(self, x: Tensor, is_target: Tensor) -> tuple[Tensor, Routing]:
        weights, chosen, routing = self.router(x, is_target, self.expert_bias)
        if (mesh := self.width_mesh) is None:
            mixed = self._mix(x, weights, chosen)
        else:
            mixed = scatter_sequence(self._mix(*(gather_sequence(t, mesh) for t in (x, weights, chosen))), mesh)
        return mixed if self.shared_experts is None else mixed + self.shared_experts(x), routing

    def _mix(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        shape, (experts, order) = self.shape, chosen.flatten().sort(stable=True)
        # `bincount` would make the host wait for the device.
        ends = torch.searchsorted(experts, torch.arange(shape.moe_num_experts + 1, device=x.device))
        routed = x.flatten(0, 1)[order // shape.moe_top_k]
        if shape.moe_score_before_experts:
            routed = (routed * weights.flatten()[order, None]).type_as(x)
        results = self.experts(routed, ends.diff())
        results = torch.empty_like(results).index_copy(0, order, results).unflatten(0, chosen.shape)
        if shape.moe_score_before_experts:
            return results.sum(dim=2)
        return (weights[..., None, :] @ results.float()).squeeze(2).type_as(x)

    @torch.no_grad()
    def adjust_bias(self, choices: Tensor, applies: Tensor) -> None:
        """After an update, favour the experts that the global batch chose less than the mean."""
        if self.expert_bias is not None:
            change = self.shape.moe_bias_rate * (choices.mean() - choices).sign()
            self.expert_bias += torch.where(applies, change - change.mean(), 0).float()
