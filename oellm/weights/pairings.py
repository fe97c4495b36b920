"""Which tensors of Transformers hold which parameters of ours. Torch-free: `conversion.py` moves the values."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from oellm.models import torch_free
from oellm.models.description import Sizes
from oellm.models.shape import Shape
from oellm.weights.model_types import ModelType, nearest_type

# From our parameters' names to theirs, applied in this order, and after those of the model type.
_RENAMINGS = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^(layers|norm)\.": r"model.\1.",
    r"^output\.": "lm_head.",
    r"\.attention\.w(.)\.": r".self_attn.\1_proj.",
    r"\.attention\.": ".self_attn.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.(feed_forward|moe\.router|moe)\.": ".mlp.",
    r"\.w1\b": ".gate_proj",
    r"\.w2\b": ".down_proj",
    r"\.w3\b": ".up_proj",
}
_ROTATED = (".wq.weight", ".wk.weight", ".wq.bias", ".wk.bias")


@dataclass(frozen=True)
class Pairing:
    """Parameters of ours and tensors of theirs that hold the same values."""

    ours: Sizes  # One parameter, or the parts of a `Fusion` in their order.
    theirs: Sizes  # One tensor, or one for each expert.
    groups: int = 1  # See `Fusion`.
    offset: float = 0.0  # Ours is theirs plus this.
    is_expert: bool = False  # Ours is a stack of their matrices.
    is_reordered: bool = False  # gpt_plus rotates neighbouring channels, and Transformers two halves.
    own_dtype: Any = None  # The torch type of a buffer, which keeps it whatever the parameters are stored as.


def pairings(shape: Shape) -> list[Pairing]:
    """Return pairings that hold each parameter of the shape once."""
    model_type = nearest_type(shape)
    unpaired = torch_free.describe(shape).sizes
    found = []
    for number in range(shape.n_layers):
        for fusion in model_type.fusions:
            names = [f"layers.{number}.{part}" for part in fusion.parts]
            if names[0] in unpaired:
                ours = {name: unpaired.pop(name) for name in names}
                rows = sum(size[0] for size in ours.values())
                theirs = {_their_name(names[0], model_type): (rows, *ours[names[0]][1:])}
                found.append(Pairing(ours, theirs, groups=fusion.groups(shape)))
    return found + [_pair_alone(name, size, shape, model_type) for name, size in unpaired.items()]


def _pair_alone(name: str, size: tuple[int, ...], shape: Shape, model_type: ModelType) -> Pairing:
    ours = {name: size}
    their_name = _their_name(name, model_type)
    if ".moe.experts." in name:
        names = [their_name.replace(".experts.", f".experts.{number}.") + ".weight" for number in range(size[0])]
        return Pairing(ours, dict.fromkeys(names, size[1:]), is_expert=True)
    if any(re.search(pattern, name) for pattern in model_type.gains_around_zero):
        return Pairing(ours, {their_name: size}, offset=1.0)
    return Pairing(ours, {their_name: size}, is_reordered=shape.name == "gpt_plus" and name.endswith(_ROTATED))


def _their_name(name: str, model_type: ModelType) -> str:
    for renamings in (model_type.renamings, _RENAMINGS):
        for pattern, replacement in renamings.items():
            name = re.sub(pattern, replacement, name)
    return name


def their_sizes(shape: Shape) -> Sizes:
    """Return the size of each tensor that Transformers stores for this shape."""
    return {name: size for pairing in pairings(shape) for name, size in pairing.theirs.items()}
