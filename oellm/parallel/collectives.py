"""Small values between ranks, as JSON. torch's own object collectives would unpickle whatever arrives."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def from_every_rank(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    device = "cpu" if "gloo" in dist.get_backend(group) else torch.device("cuda", torch.cuda.current_device())
    text = json.dumps(value).encode()
    longest = torch.tensor([len(text)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    padded = bytearray(text.ljust(int(longest.item())))  # JSON ignores the spaces.
    own = torch.frombuffer(padded, dtype=torch.uint8).to(device)
    texts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(texts, own, group)
    return [json.loads(text.cpu().numpy().tobytes()) for text in texts]


def on_first_rank(action: Callable[[], Any]) -> Any:
    """Every rank gets the result, and none goes on before it exists."""
    return from_every_rank(action() if dist.get_rank() == 0 else None)[0]
