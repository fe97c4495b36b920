"""The keys and values of the tokens so far, so that sampling computes each token once."""

from __future__ import annotations

from torch import Tensor, nn


class KeyValueCache:
    def __init__(self, capacity: int) -> None:
        self.length = 0  # The caller raises it after each pass.
        self._capacity = capacity
        self._stores: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, owner: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """From this pass's keys and values to all of them. Each is (rows, length, heads, head_dim)."""
        if owner not in self._stores:
            size = (len(k), self._capacity, *k.shape[2:])
            self._stores[owner] = k.new_empty(size), v.new_empty(size)
        (keys, values), end = self._stores[owner], self.length + k.shape[1]
        keys[:, self.length : end], values[:, self.length : end] = k, v
        return keys[:, :end], values[:, :end]
