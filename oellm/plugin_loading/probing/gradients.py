"""Finding a loss or a gradient that is not finite, and a parameter that gets no gradient."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from oellm.plugin_loading.probing.probe import Fault, Moment, NotFinite, Probe, Sequences


class Gradients:
    """What the backward passes so far have shown."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._trainable = {name: each for name, each in probe.model.named_parameters() if each.requires_grad}
        self.missing = list(self._trainable)  # Those whose gradient has been absent or zero in every pass.

    def add_pass(self, sequences: Sequences, moment: Moment) -> None:
        output = self._probe.run(sequences, moment, self._probe.require_finite)
        for number, by_name in output.reported.items():
            for name, sums in by_name.items():
                if not sums.isfinite().all() and not (output.loss is not None and output.loss.isfinite()):
                    raise NotFinite(f'layers.{number} reports a "{name}" that is not finite.')
        if output.loss is None or not output.loss.isfinite():
            raise NotFinite("The head's loss is not finite.")
        if not output.loss.requires_grad:
            return
        with self._watching() as not_finite:
            output.loss.backward()
        if not_finite:  # The backward pass reaches the cause before all that it spoils.
            raise NotFinite(f"The gradient of {not_finite[0]} is not finite. The cause is in that layer or just after.")

    def require_all(self) -> list[str]:
        """Refuse a parameter without a gradient. Returns a warning of those that may only have lacked their tokens."""
        reached = {_without_indices(name) for name in self._trainable if name not in self.missing}
        unreached = [name for name in self.missing if _without_indices(name) not in reached]
        if unreached:
            others = f", nor do {len(unreached) - 1} more" if len(unreached) > 1 else ""
            raise Fault(
                f"{unreached[0]} gets no gradient{others}. "
                "Use it in the forward pass, remove it, or freeze it with requires_grad_(False)."
            )
        if self.missing:
            return [f"{self.missing[0]} got no gradient. That is in order only for an expert that got no token."]
        return []

    @contextmanager
    def _watching(self) -> Iterator[list[str]]:
        """Look at each gradient as it arrives, and free it."""
        not_finite: list[str] = []

        def look(name: str, parameter: nn.Parameter) -> None:
            gradient: Tensor | None = parameter.grad
            parameter.grad = None
            if gradient is None or not gradient.numel():
                return
            largest = gradient.to_dense().abs().max()
            if not largest.isfinite():
                not_finite.append(name)
            elif largest > 0 and name in self.missing:
                self.missing.remove(name)

        with ExitStack() as hooks:
            for name, parameter in self._trainable.items():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(functools.partial(look, name)))
            yield not_finite


def _without_indices(name: str) -> str:
    """The same for all of a block's experts, where these are modules in a list."""
    return re.sub(r"(?<!^layers)\.\d+(?=\.|$)", ".*", name)
