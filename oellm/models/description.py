"""What planning, optimizers and exports need to know about a model, as plain values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

from .shape import Shape

Sizes = dict[str, tuple[int, ...]]


class Role(str, Enum):
    """What a parameter is for. That gives its optimizer, its weight decay and its default initial value."""

    EMBEDDING = "embedding"  # A head that is tied to the embedding has this role too.
    HEAD = "head"
    MATRIX = "matrix"  # A linear map between hidden features.
    BRANCH_OUTPUT = "branch_output"  # The same, where its result is added to the residual stream.
    EXPERT = "expert"  # A stack of matrices, one for each expert.
    GATE = "gate"  # A matrix of a router or a gate. Its rows stand for experts or heads, and not for features.
    CONVOLUTION = "convolution"  # The taps of a convolution. They decay, and are no matrix to Muon.
    GAIN = "gain"
    BIAS = "bias"
    VECTOR = "vector"  # Any other parameter that acts on each channel alone, whatever its number of axes.
    UNDECLARED = "undeclared"  # It has several axes, and neither its module nor its name says what it is.


@dataclass(frozen=True)
class ParameterInfo:
    size: tuple[int, ...]
    role: Role

    @property
    def count(self) -> int:
        return math.prod(self.size)


@dataclass(frozen=True)
class Cost:
    """What a layer costs for each token, beyond what follows from its parameters. Activations are counted in values."""

    mixing_flops: int = 0  # Forward and backward FLOPs that involve no parameter, such as attention's scores.
    kept: int = 0  # Kept for the backward pass.
    kept_uncompiled: int = 0  # Kept as well in a block that is not compiled.
    kept_uncompiled_float32: int = 0  # The same, for values that stay in float32 under mixed precision.
    kept_by_op: int = 0  # What selective activation checkpointing by operation keeps, in place of all of those.
    gradients: int = 0  # Alive only during the layer's own backward pass.


@dataclass(frozen=True)
class BlockInfo:
    costs: tuple[Cost, ...]  # Of the norms and residuals, of the token mixer, and of the MLP.
    compiles_whole: bool  # False: a layer of the block cannot be part of one compiled graph.


@dataclass(frozen=True)
class ModelDescription:
    """A model's parameters and its costs at one sequence length."""

    shape: Shape
    parameters: dict[str, ParameterInfo]  # By name. A tied matrix is listed once, as the embedding.
    blocks: tuple[BlockInfo, ...]

    @property
    def sizes(self) -> Sizes:
        return {name: parameter.size for name, parameter in self.parameters.items()}

    @property
    def parameter_count(self) -> int:
        return sum(parameter.count for parameter in self.parameters.values())

    @property
    def active_parameter_count(self) -> int:
        """How many parameters one token meets."""
        return sum(self._active(parameter) for parameter in self.parameters.values())

    @property
    def flops_per_token(self) -> int:
        """Forward and backward. By convention, attention gets no discount for being causal."""
        multiplied = sum(self._active(parameter) for parameter in self.parameters.values() if len(parameter.size) > 1)
        if not self.shape.enable_weight_tying:  # The embedding is only looked up.
            multiplied -= self.shape.vocab_size * self.shape.dim
        mixing = sum(cost.mixing_flops for block in self.blocks for cost in block.costs)
        return 6 * multiplied + mixing

    def _active(self, parameter: ParameterInfo) -> int:
        if parameter.role is Role.EXPERT:
            return parameter.count * self.shape.moe_top_k // self.shape.moe_num_experts
        return parameter.count


def block_number(parameter_name: str) -> int | None:
    """The block that holds a parameter, or None for one outside the blocks."""
    parts = parameter_name.split(".")
    return int(parts[1]) if parts[0] == "layers" else None


def residual_cost(shape: Shape) -> Cost:
    """The cost of a block's own work. Uncompiled, each of its norms keeps two float32 copies of its input."""
    norms = 2 * (shape.has_norms_before + shape.has_norms_after)
    kept = 2 * shape.dim  # What the two layers read.
    if shape.has_norms_after:
        kept += shape.dim  # The MLP's result, which is otherwise only added.
    return Cost(kept=kept, kept_uncompiled_float32=2 * norms * shape.dim, gradients=2 * shape.dim)
