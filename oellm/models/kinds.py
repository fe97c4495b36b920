"""The kinds of layer that `model.layer_types` and `model.mlp_layer_types` can name."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .shape import DENSE, FULL, LINEAR, SLIDING, SPARSE, Shape

if TYPE_CHECKING:
    from .layer import Layer

# A built-in layer is registered by one line here. It names a file of this folder and a class, and imports
# neither, so that a login node knows the names without torch.
TOKEN_MIXERS = {
    FULL: "attention.Attention",
    SLIDING: "attention.SlidingAttention",
    LINEAR: "delta_net.GatedDeltaNet",
}
MLPS = {
    DENSE: "feed_forward.DenseMLP",
    SPARSE: "experts.MixtureOfExperts",
}


@dataclass(frozen=True)
class LayerKinds:
    """The built-in layers together with a plug-in's, and the values of their options."""

    added: Mapping[str, type[Layer]] = field(default_factory=dict)
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By kind, and then by the option's name.

    def layer_class(self, kind: str) -> type[Layer]:
        if kind in self.added:
            return self.added[kind]
        file, class_name = {**TOKEN_MIXERS, **MLPS}[kind].split(".")
        return getattr(importlib.import_module(f".{file}", __package__), class_name)

    def option_values(self, kind: str) -> dict[str, Any]:
        defaults = {name: option.default for name, option in self.layer_class(kind).options.items()}
        return {**defaults, **self.options.get(kind, {})}

    def build(self, kind: str, shape: Shape, block_number: int) -> Layer:
        layer_class = self.layer_class(kind)
        arguments = self.option_values(kind)
        if "block_number" in inspect.signature(layer_class.__init__).parameters:
            arguments["block_number"] = block_number
        return layer_class(shape, **arguments)

    def uses_cache(self, kind: str) -> bool:
        """A plug-in's token mixer must say so itself, since a hook may look at tokens that its parent does not keep."""
        if kind in self.added:
            return vars(self.added[kind]).get("uses_cache", False)
        return getattr(self.layer_class(kind), "uses_cache", False)


BUILT_IN = LayerKinds()
