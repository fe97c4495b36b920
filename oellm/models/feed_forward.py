"""The dense MLP. At two layers of SwiGLU, its parameters have TorchTitan's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .context import Context
from .description import Cost, Role
from .initial_weights import SHRINKS_WITH_DEPTH
from .layer import MLP
from .shape import Shape

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


class HiddenLayer(nn.Module):
    """activation(w1(x)), times w3(x) if it is gated."""

    def __init__(self, inputs: int, width: int, gated: bool, bias: bool, activation: str, split: str) -> None:
        super().__init__()
        self.activation = activation
        self.w1 = nn.Linear(inputs, width, bias=bias)
        self.w3 = nn.Linear(inputs, width, bias=bias) if gated else None
        self.tensor_parallel = {"w1": split, "w3": split}

    def forward(self, x: Tensor) -> Tensor:
        activated = _ACTIVATIONS[self.activation](self.w1(x))
        if self.w3 is None:
            return activated
        return activated * self.w3(x)


class FeedForward(HiddenLayer):
    """An MLP of any width and depth. It is its own first hidden layer, which keeps the names `w1` and `w3` short."""

    def __init__(
        self, dim: int, width: int, layers: int = 2, gated: bool = True, bias: bool = False, activation: str = "silu"
    ) -> None:
        super().__init__(dim, width, gated, bias, activation, "columns")
        self.inner = nn.ModuleList(
            HiddenLayer(width, width, gated, bias, activation, "columns_after_columns") for _ in range(layers - 2)
        )
        self.w2 = nn.Linear(width, dim, bias=bias)
        self.roles = {"w2.weight": Role.BRANCH_OUTPUT}
        self.tensor_parallel["w2"] = "rows"

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        for hidden_layer in self.inner:
            x = hidden_layer(x)
        return self.w2(x)


class DenseMLP(FeedForward, MLP):
    """The MLP `dense`: a `FeedForward` at the model's sizes."""

    def __init__(self, shape: Shape) -> None:
        gated = shape.mlp_activation == "swiglu"
        super().__init__(shape.dim, shape.hidden_dim, shape.mlp_layers, gated, shape.mlp_bias, shape.hidden_act)
        if shape.init_scheme == "torchtitan":
            names = [name for name, _ in self.named_parameters() if name.endswith("w3.weight")]
            self.initial_values = dict.fromkeys(names, SHRINKS_WITH_DEPTH)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        return super().forward(x)

    @classmethod
    def cost(cls, shape: Shape, seq_len: int, **options: Any) -> Cost:
        matmuls = (shape.mlp_layers - 1) * (2 if shape.mlp_activation == "swiglu" else 1)
        results = matmuls * shape.hidden_dim
        # Uncompiled, it also keeps the activations of those results.
        return Cost(
            kept=results,
            kept_uncompiled=results,
            kept_by_op=shape.hidden_dim + shape.dim,
            gradients=2 * shape.hidden_dim,
        )
