"""Which tensors pass from one block to a later one, from the `receives` tables of the blocks' modules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from .shape import ModelError


@dataclass
class Routes:
    """The routes of one block. They are followed outside it, so its compiled code depends on no block's number."""

    sources: dict[str, str] = field(default_factory=dict)  # For each name that it receives, the block that sends it.
    wanted: tuple[str, ...] = ()  # The names that later blocks receive from it.

    @property
    def is_empty(self) -> bool:
        return not self.sources and not self.wanted

    def collect(self, sent: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """What this block receives. `sent` is by the earlier blocks' numbers, and then by name."""
        received = {}
        for name, source in self.sources.items():
            if name not in sent[source]:
                raise ModelError(f'Block {source} has not called context.send("{name}", ...), which a later one needs.')
            received[name] = sent[source][name]
        return received


def find_routes(blocks: nn.ModuleDict) -> dict[str, Routes]:
    """The routes of each block, by its number."""
    routes: dict[str, Routes] = {}
    for number, block in blocks.items():
        sources: dict[str, str] = {}
        for module_name, module in block.named_modules(prefix=f"layers.{number}"):
            receives = getattr(module, "receives", {})
            if not isinstance(receives, dict):
                raise ModelError(f'The receives of {module_name} must be a table such as {{"values": 0}}.')
            for name, source in receives.items():
                if str(source) not in routes:
                    raise ModelError(f'{module_name} receives "{name}" from {source!r}, which is no earlier block.')
                if sources.setdefault(name, str(source)) != str(source):
                    raise ModelError(f'Block {number} receives "{name}" from two blocks. Send it under two names.')
        for name, source in sources.items():
            routes[source].wanted = tuple(sorted({*routes[source].wanted, name}))
        routes[number] = Routes(sources)
    return routes
