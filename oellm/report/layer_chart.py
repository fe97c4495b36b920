"""A chart of one figure with a line for each layer, coloured by depth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from oellm.report.chart import ALARM, GREY, LARGEST_VALUE, Drawing, Mark, MarkKind, drawing
from oellm.report.curve import Point
from oellm.report.layers import LayerCurves

if TYPE_CHECKING:
    from matplotlib.cm import ScalarMappable

_PATTERN_OUTSIDE_BLOCKS = {"embedding": "dashed", "head": "dotted"}
_DEPTH_COLOURS = ("#5b4bc4", "#2a8fc7", "#2fae7c", "#c2b31f")  # Readable on light and dark pages, and never red.


@dataclass(frozen=True)
class FigureKind:
    title: str
    unit: str = ""
    is_size: bool = False  # It spans decades, and its peaks matter more than its mean.


def layer_chart(
    kind: FigureKind, layers: LayerCurves, marks: Sequence[Mark], first_layer: str | None, owner: str
) -> str:
    """Return an `<svg>` element, or nothing without a finite value. `first_layer` is picked out."""
    points = {layer: _drawn_points(curve.points, kind) for layer, curve in layers.curves.items()}
    all_points = [point for own in points.values() for point in own]
    if not all_points:
        return ""
    with drawing(kind.title, owner, width=0.72) as picture:
        depths = _add_depth_scale(picture, [int(layer) for layer in points if layer.isdigit()])
        for layer, own in points.items():
            style = _style(layer, depths, first_layer)
            values = [min(point.value, LARGEST_VALUE) for point in own]
            marker = "o" if len(own) == 1 else ""
            tooltip = picture.tooltip(_layer_name(layer))
            picture.axes.plot([point.step for point in own], values, marker=marker, gid=tooltip, **style)
        for layer, step in layers.first_non_finite.items():
            picture.mark_top(step, "X", ALARM, f"{_layer_name(layer)}: not finite at step {step:,}")
        for mark in marks:
            _draw_mark(picture, mark)
        picture.scale(all_points, kind.unit, log_from_ratio=3 if kind.is_size else None)
        if picture.axes.get_legend_handles_labels()[0]:
            picture.axes.legend(loc="best", fontsize=8)
        return picture.svg()


def _drawn_points(points: Sequence[Point], kind: FigureKind) -> list[Point]:
    if not kind.is_size:
        return [replace(point, low=point.value, high=point.value) for point in points]
    # A frozen layer, or a step at learning rate 0, has no place on a logarithmic axis.
    return [replace(point, value=point.high, low=point.high) for point in points if point.high > 0]


def _layer_name(layer: str) -> str:
    return f"block {layer}" if layer.isdigit() else layer


def _style(layer: str, depths: ScalarMappable, first_layer: str | None) -> dict[str, Any]:
    if layer == first_layer:
        return {"color": ALARM, "linewidth": 2.2, "zorder": 3, "label": f"{_layer_name(layer)} went first"}
    if layer.isdigit():
        return {"color": depths.cmap(int(layer)), "linewidth": 1}
    return {"color": GREY, "linewidth": 1, "linestyle": _PATTERN_OUTSIDE_BLOCKS.get(layer, "solid"), "label": layer}


def _add_depth_scale(picture: Drawing, blocks: Sequence[int]) -> ScalarMappable:
    from matplotlib import cm, colors, ticker

    count = max(blocks, default=0) + 1
    palette = colors.LinearSegmentedColormap.from_list("depth", _DEPTH_COLOURS, N=max(count, 2))
    depths = cm.ScalarMappable(colors.Normalize(-0.5, max(count, 2) - 0.5), palette)
    place = picture.axes.inset_axes((1.03, 0, 0.025, 1))
    scale = picture.axes.figure.colorbar(depths, cax=place, label="block")
    scale.set_ticks(ticker.MaxNLocator(nbins=6, integer=True, min_n_ticks=1))
    place.set_ylim(-0.5, count - 0.5)
    place.spines["outline"].set_visible(False)
    for colours in place.collections:
        colours.set_rasterized(False)  # A fine scale would be an image, which the page does not load.
    return depths


def _draw_mark(picture: Drawing, mark: Mark) -> None:
    if mark.kind is MarkKind.DIVERGENCE:
        picture.mark_across(mark.step, ALARM, "solid", mark.text)
    elif mark.kind is MarkKind.RESTART:
        picture.mark_across(mark.step, GREY, "dashed", mark.text)
    else:
        picture.mark_top(mark.step, mark.kind.value, GREY, mark.text)
