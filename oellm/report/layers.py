"""One figure of every layer over any number of steps, in bounded memory."""

from __future__ import annotations

from collections.abc import Mapping

from oellm.report.curve import Curve, is_number

MAX_POINTS_OF_A_LAYER = 120  # A deep model puts a hundred curves into one chart.


class LayerCurves:
    """A layer is a block's number as text, "embedding" or "head"."""

    def __init__(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.first_non_finite: dict[str, int] = {}  # The step, by layer.

    def add(self, step: int, by_layer: Mapping[str, float | None]) -> None:
        for layer, value in by_layer.items():
            if layer not in self.curves:
                self.curves[layer] = Curve(MAX_POINTS_OF_A_LAYER)
            if value is not None and is_number(value):
                self.curves[layer].add(step, value)
            else:
                self.first_non_finite.setdefault(layer, step)
