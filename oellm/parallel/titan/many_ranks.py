"""FSDP cuts each parameter into a piece for every rank, and looks at two. Start-up so grows with the ranks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_param


class Pieces:
    """The pieces of `torch.chunk`, then empty ones. Each is cut when it is asked for."""

    def __init__(self, tensor: Tensor, num_chunks: int, dim: int) -> None:
        self._tensor, self._dim, self._size = tensor, dim, math.ceil(tensor.size(dim) / num_chunks)

    def __getitem__(self, rank: int) -> Tensor:
        start, end = rank * self._size, min((rank + 1) * self._size, self._tensor.size(self._dim))
        return self._tensor.narrow(self._dim, start, end - start) if start < end else self._tensor.new_empty(0)


@contextlib.contextmanager
def cutting_lazily() -> Iterator[None]:
    namespace = vars(_fsdp_param)
    eager, namespace["_chunk_with_empty"] = namespace["_chunk_with_empty"], Pieces
    try:
        yield
    finally:
        namespace["_chunk_with_empty"] = eager
