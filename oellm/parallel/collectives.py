"""Small values between ranks, as JSON. torch's own object collectives would unpickle whatever arrives."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


def from_every_rank(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Each rank's value, in the order of the ranks."""
    device = torch.device("cpu")
    if "gloo" not in dist.get_backend(group):
        device = torch.device("cuda", torch.cuda.current_device())
    text = json.dumps(value).encode()
    longest = torch.tensor([len(text)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    padded = bytearray(text.ljust(int(longest.item())))  # JSON ignores the spaces.
    own = torch.frombuffer(padded, dtype=torch.uint8).to(device)
    texts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(texts, own, group)
    return [json.loads(text.cpu().numpy().tobytes()) for text in texts]


def on_first_rank(action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0. Every rank gets the result, and none continues before it exists."""
    result = None
    if dist.get_rank() == 0:
        result = action()
    return from_every_rank(result)[0]


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """The array as a tensor on the host, from which a copy to `device` does not make the host wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory()
    return tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)
