"""FSDP cuts each parameter into a piece for every rank, and uses only two. Cutting lazily keeps start-up short."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_param


class Pieces:
    """The pieces of `torch.chunk`, then empty ones. Each is cut when it is asked for."""

    def __init__(self, tensor: Tensor, num_chunks: int, dim: int) -> None:
        self._tensor = tensor
        self._dim = dim
        self._size = math.ceil(tensor.size(dim) / num_chunks)

    def __getitem__(self, rank: int) -> Tensor:
        start = rank * self._size
        end = min(start + self._size, self._tensor.size(self._dim))
        if start >= end:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, end - start)


@contextlib.contextmanager
def cutting_lazily() -> Iterator[None]:
    namespace = vars(_fsdp_param)
    eager = namespace["_chunk_with_empty"]
    namespace["_chunk_with_empty"] = Pieces
    try:
        yield
    finally:
        namespace["_chunk_with_empty"] = eager
