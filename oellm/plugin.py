"""What a plug-in file may import and rely on. docs/extending.md says what such a file defines."""

from __future__ import annotations

from typing import Any

from oellm.config.job import Job
from oellm.config.key import Key, MayChange
from oellm.models.attention import Attention, attend
from oellm.models.block import Block
from oellm.models.context import Context, Loss, Metric
from oellm.models.decoder import Decoder
from oellm.models.description import Cost
from oellm.models.feed_forward import FeedForward
from oellm.models.initial_weights import Normal
from oellm.models.layer import MLP, Option, TokenMixer
from oellm.models.rope import rotate
from oellm.models.shape import Shape

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Context",
    "Cost",
    "Decoder",
    "FeedForward",
    "Job",
    "Loss",
    "Metric",
    "Normal",
    "Option",
    "Shape",
    "TokenMixer",
    "attend",
    "key",
    "rotate",
]


def key(name: str, default: Any, help: str = "", kind: str | None = None, **limits: Any) -> Key:
    """The job key `plugin.<name>`. Its kind is the default's type unless given; a default of None needs it."""
    kind = kind or type(default).__name__
    if kind not in ("bool", "int", "float", "str", "list[int]", "list[float]", "list[str]"):
        raise TypeError(f'the key {name} needs a kind, such as kind="int" or kind="list[int]"')
    limits = {"may_change": MayChange.ON_RESUME, "is_chosen_later": True, **limits}
    return Key(f"plugin.{name}", kind, default, help, optional=default is None, **limits)
