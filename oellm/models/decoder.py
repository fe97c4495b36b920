"""The decoder that both models are. A `Shape` says which; parameter names are TorchTitan's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention.flex_attention import BlockMask

from oellm.errors import UserError
from oellm.loss.fused_head import Head
from oellm.models.attention import Attention
from oellm.models.cache import KeyValueCache
from oellm.models.feed_forward import FeedForward
from oellm.models.initial_weights import Normal, Rule, fill, plain_name
from oellm.models.moe import MoE, Routing
from oellm.models.positions import Context, block_document_mask, dense_document_mask, dynamic_rope, rope_table
from oellm.models.shape import Shape

BASE_STD = 0.02
# Their spread shrinks with depth. In a mixture of experts TorchTitan does the same to `w3` and the router.
_SCALED_BY_DEPTH = ("wo.weight", "w2.weight", "experts.w2", "experts.w3", "experts.w3.weight", "router.gate.weight")


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.attention = Attention(shape)
        self.ffn_norm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.tensor_parallel = {"attention_norm": "copied", "attention": "whole_sequence", "ffn_norm": "copied"}
        self.moe = MoE(shape) if shape.moe_enabled else None
        if self.moe is None:
            gated = shape.mlp_activation == "swiglu"
            self.feed_forward = FeedForward(
                shape.dim, shape.hidden_dim, shape.mlp_layers, gated, shape.mlp_bias, shape.hidden_act
            )
            self.tensor_parallel["feed_forward"] = "whole_sequence"

    def forward(self, x: Tensor, context: Context) -> Tensor | tuple[Tensor, Routing]:
        x = x + self.attention(self.attention_norm(x), context)
        if self.moe is None:
            return x + self.feed_forward(self.ffn_norm(x))
        mixed, routing = self.moe(self.ffn_norm(x), context.is_target)
        return x + mixed, routing


class _AlsoMinimise(torch.autograd.Function):
    """Lets a pipeline stage without the head add a term to the loss, whose own gradient is always 1."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, term: Tensor) -> Tensor:
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)


class Decoder(nn.Module):
    """Build it anywhere, the meta device included; `init_weights` then gives every tensor its values.

    A pipeline stage is a copy in which the other stages' modules are None, or missing from `layers`.
    """

    rope: Tensor

    def __init__(self, shape: Shape, max_length: int) -> None:
        super().__init__()
        self.shape = shape
        self.seed: int | None = 0  # None: the weights are about to be loaded, so none are drawn.
        self.tensor_mesh: DeviceMesh | None = None
        self.cache: KeyValueCache | None = None
        self.tok_embeddings = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict({str(number): Block(shape) for number in range(shape.n_layers)})
        self.norm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.output = Head(shape.dim, shape.vocab_size)
        self.tensor_parallel = {"tok_embeddings": "vocabulary", "norm": "copied", "output.weight": "split"}
        self.register_buffer("rope", torch.empty(max_length, 2, shape.head_dim), persistent=False)
        self.tie()

    def forward(
        self,
        x: Tensor,
        labels: Tensor | None = None,
        positions: Tensor | None = None,
        losses_out: Tensor | None = None,
        routing_out: Tensor | None = None,
    ) -> Tensor:
        """From tokens to logits; or with labels, to the sum over all targets of what training minimises.

        Figures leave through arguments, which a pipeline splits by row and hands to every stage:
        losses_out is (rows, length, 2), for each token's cross-entropy and z-loss (in evaluation mode, see `Head`);
        routing_out is (rows, layers, experts + 1), for the choices of each expert and then the balance loss.
        """
        hidden = x if self.tok_embeddings is None else self.tok_embeddings(x)
        context, balance = self._context(hidden, labels, positions), []
        if self.shape.rope_scaling == "dynamic":
            context = replace(context, rope=dynamic_rope(self.shape, context.positions, self._lengths(context, labels)))
        windowed = self._with_window(context, len(hidden)) if self.shape.sliding_layers else context
        for number, layer in self.layers.items():
            hidden = layer(hidden, windowed if self.shape.is_sliding(int(number)) else context)
            if isinstance(hidden, tuple):
                hidden, routing = hidden
                balance.append(routing.balance_loss(self.shape.moe_top_k, self.tensor_mesh))
                if routing_out is not None:
                    routing_out[:, int(number)] = torch.cat([routing.choices, balance[-1][:, None]], dim=1).detach()
        result = hidden if self.output is None else self.output(self.norm(hidden), labels, losses_out)
        if labels is None or not balance or not self.shape.moe_aux_loss_coeff:
            return result
        term = self.shape.moe_aux_loss_coeff * torch.stack(balance).sum()
        return _AlsoMinimise.apply(result, term) if self.output is None else result + term

    def _context(self, hidden: Tensor, labels: Tensor | None, positions: Tensor | None) -> Context:
        rows, held = hidden.shape[:2]
        rank, ranks = (self.tensor_mesh.get_local_rank(), self.tensor_mesh.size()) if self.tensor_mesh else (0, 1)
        if labels is None:
            is_target = hidden.new_ones(rows, held, dtype=torch.bool)
        else:
            is_target = labels[:, rank * held : (rank + 1) * held] >= 0
        if self.cache is not None:
            seen = torch.arange(self.cache.length + held, device=hidden.device)
            new = seen[None, self.cache.length :]
            is_visible = seen <= new.T if self.cache.length else None
            return Context(new, self.rope[new], is_visible, is_target, self.cache)
        if positions is None or self.shape.attn_mask_type == "causal":
            length = held * ranks
            return Context(torch.arange(length, device=hidden.device)[None], self.rope[None, :length], None, is_target)
        positions = positions.clone()  # A slice's offset would make each micro-batch a new case for the compiler.
        return Context(positions, self.rope[positions], self._mask(positions), is_target)

    def _mask(self, reach: Tensor) -> Tensor | BlockMask:
        """`reach` is (rows, length): how far back each token sees."""
        # FlexAttention has no backward pass on CPUs, and no kernel for narrow heads.
        is_flex = reach.is_cuda and self.shape.head_dim >= 16
        return block_document_mask(reach) if is_flex else dense_document_mask(reach)

    def _with_window(self, context: Context, rows: int) -> Context:
        window, positions = self.shape.sliding_window, context.positions
        length = self._row_length(context)
        if length <= window:
            return context
        if self.cache is not None:
            distance = positions.T - torch.arange(length, device=positions.device)
            return replace(context, mask=(distance >= 0) & (distance < window))
        return replace(context, mask=self._mask(positions.expand(rows, -1).clamp(max=window - 1).contiguous()))

    def _row_length(self, context: Context) -> int:
        return context.positions.shape[1] + (self.cache.length if self.cache else 0)

    def _lengths(self, context: Context, labels: Tensor | None) -> Tensor:
        """Of each row. A score must not depend on the padding that its batch gave it."""
        length, device = self._row_length(context), context.positions.device
        if labels is None or self.training:
            return torch.tensor([length], device=device)
        return (torch.arange(1, length + 1, device=device) * (labels >= 0)).amax(dim=1)

    def tie(self) -> None:
        if self.shape.enable_weight_tying:
            self.output.weight = self.tok_embeddings.weight  # type: ignore[assignment]

    def init_buffers(self) -> None:
        self.rope.copy_(rope_table(self.shape, len(self.rope)))

    @torch.no_grad()
    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        self.tie()  # `to_empty` gives each unsharded module a tensor of its own.
        for module in self.modules():
            if hasattr(type(module), "init_buffers"):
                module.init_buffers()  # type: ignore[operator]
        if self.seed is not None:
            rules = self.initial_rules()
            for name, parameter in self.named_parameters():
                fill(parameter, rules[plain_name(name)], self.seed, plain_name(name))

    def initial_rules(self) -> dict[str, Rule]:
        """A module's `initial_values`, by names relative to it, beat the defaults."""
        declared = {
            plain_name(f"{prefix}.{name}").lstrip("."): rule
            for prefix, module in self.named_modules()
            for name, rule in vars(module).get("initial_values", getattr(type(module), "initial_values", {})).items()
        }
        dimensions = {plain_name(name): parameter.ndim for name, parameter in self.named_parameters()}
        return {
            name: declared[name] if name in declared else self._default_rule(name, ndim)
            for name, ndim in dimensions.items()
        }

    def _default_rule(self, name: str, ndim: int) -> Rule:
        shape = self.shape
        if name.endswith("norm.weight"):
            return 1.0
        if name.endswith(".bias"):
            return 0.0
        if ndim < 2:
            raise UserError(f"The parameter {name} has no initial value. List it in its module's initial_values.")
        is_stock = shape.init_scheme == "torchtitan"
        head = Normal(shape.dim**-0.5, cut_at_stds=3)
        if name == "output.weight":
            return head
        if name == "tok_embeddings.weight":
            if not shape.enable_weight_tying:
                return Normal(1.0)
            # As a head, a matrix of unit variance would start at a huge loss.
            return head if is_stock else Normal(BASE_STD, cut_at_stds=3)
        scaled_by_depth = (*_SCALED_BY_DEPTH, "w3.weight") if is_stock else _SCALED_BY_DEPTH
        if name.startswith("layers.") and name.endswith(scaled_by_depth):
            depth = int(name.split(".")[1]) + 1 if shape.depth_init else shape.n_layers
            return Normal(BASE_STD / (2 * depth) ** 0.5)
        return Normal(BASE_STD)
