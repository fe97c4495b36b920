"""All that a step adds up over its micro-batches and its ranks, by name, in one vector."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from oellm.models.context import Metric
from oellm.models.decoder import Output

Declared = Mapping[str, Mapping[str, Metric]]  # By block and then by name, as in `Decoder.declared`.


@dataclass(frozen=True)
class Sums:
    """Named views of one float64 vector, which one collective sums over the ranks."""

    vector: Tensor
    targets: Tensor  # Their number.
    loss: Tensor  # The cross-entropy, summed over the targets.
    z_loss: Tensor
    squared_norm: Tensor  # Of the summed loss's gradient.
    reported: dict[str, dict[str, Tensor]]  # By block and by name: the sums, and then their number of targets.

    @classmethod
    def zeros(cls, declared: Declared, device: torch.device) -> Sums:
        reported = sum(metric.size + 1 for by_name in declared.values() for metric in by_name.values())
        return cls.over(torch.zeros(4 + reported, dtype=torch.float64, device=device), declared)

    @classmethod
    def over(cls, vector: Tensor, declared: Declared) -> Sums:
        """Give names to the entries of a vector, such as a copy of another's."""
        targets, loss, z_loss, squared_norm = vector[:4]
        rest = vector[4:]
        reported: dict[str, dict[str, Tensor]] = {}
        for block, by_name in declared.items():
            reported[block] = {}
            for name, metric in by_name.items():
                reported[block][name] = rest[: metric.size + 1]
                rest = rest[metric.size + 1 :]
        return cls(vector, targets, loss, z_loss, squared_norm, reported)

    def add_losses(self, output: Output) -> None:
        if output.by_token is not None:  # A pipeline stage without the head has none.
            self.loss.add_(output.by_token["loss"].sum(dtype=torch.float64))
            self.z_loss.add_(output.by_token["z_loss"].sum(dtype=torch.float64))

    def add_reported(self, output: Output) -> None:
        totals = []
        addends = []
        for block, by_name in output.reported.items():
            for name, sums_and_count in by_name.items():
                totals.append(self.reported[block][name])
                addends.append(sums_and_count.detach())
        if totals:
            torch._foreach_add_(totals, addends)

    def sum_over_ranks(self) -> None:
        if dist.get_world_size() > 1:
            dist.all_reduce(self.vector)

    def without_counts(self) -> dict[str, dict[str, Tensor]]:
        """The reported sums alone. They are views too, and so follow the vector."""
        return {block: {name: sums[:-1] for name, sums in by_name.items()} for block, by_name in self.reported.items()}
