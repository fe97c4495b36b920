"""`qwen3_custom`: Qwen3's forward pass with Titan-OELLM's initialisation."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from oellm.models.flavors import Shape
from oellm.models.head import Head
from oellm.models.initial_weights import Normal, fill, plain_name
from oellm.models.layers import Attention, FeedForward, rope_table

BASE_STD = 0.02


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention = Attention(shape)
        self.feed_forward = FeedForward(shape.dim, shape.hidden_dim)
        self.attention_norm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.ffn_norm = nn.RMSNorm(shape.dim, shape.norm_eps)

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rope)
        return x + self.feed_forward(self.ffn_norm(x))


class Qwen3(nn.Module):
    """Build it anywhere, the meta device included; `init_weights` then gives every tensor its values."""

    rope: Tensor

    def __init__(self, shape: Shape, max_length: int, seed: int = 0) -> None:
        super().__init__()
        self.shape, self._seed = shape, seed
        self.tok_embeddings = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict({str(number): Block(shape) for number in range(shape.n_layers)})
        self.norm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.output = Head(shape.dim, shape.vocab_size)
        self.register_buffer("rope", torch.empty(max_length, 2, shape.head_dim // 2), persistent=False)
        self._tie()

    def forward(self, tokens: Tensor, labels: Tensor | None = None) -> Tensor:
        """The logits, or with labels the summed loss."""
        hidden, rope = self.tok_embeddings(tokens), self.rope[: tokens.shape[1]]
        for layer in self.layers.values():
            hidden = layer(hidden, rope)
        return self.output(self.norm(hidden), labels)

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        self._tie()  # `to_empty` gives each unsharded module a tensor of its own.
        table = rope_table(self.shape.head_dim, len(self.rope), self.shape.rope_theta)
        self.rope = table.to(buffer_device or self.rope.device)
        for name, parameter in self.named_parameters():
            fill(parameter, self._initial_rule(plain_name(name)), self._seed, plain_name(name))

    def _tie(self) -> None:
        if self.shape.enable_weight_tying:
            self.output.weight = self.tok_embeddings.weight  # type: ignore[assignment]

    def _initial_rule(self, name: str) -> Normal | float:
        shape = self.shape
        if name.endswith("norm.weight"):
            return 1.0
        if name == "tok_embeddings.weight":  # As a head, a matrix of unit variance would start at a huge loss.
            return Normal(BASE_STD, cut_at_stds=3) if shape.enable_weight_tying else Normal(1.0)
        if name == "output.weight":
            return Normal(shape.dim**-0.5, cut_at_stds=3)
        if name.endswith((".wo.weight", ".w2.weight")):
            depth = int(name.split(".")[1]) + 1 if shape.depth_init else shape.n_layers
            return Normal(BASE_STD / (2 * depth) ** 0.5)
        return Normal(BASE_STD)
