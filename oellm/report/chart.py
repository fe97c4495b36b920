"""A line chart over steps, which matplotlib draws as a standalone SVG. Text stays text, and is never read as math."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np

from oellm.report.curve import Point

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# After Okabe and Ito, so that they stay apart for colour-blind readers. Brown stands for black, for dark pages.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c564b", "#999999")
MAX_MARKERS = 40  # A longer line has no markers, and a band in place of error bars.
_LARGEST_VALUE = 1e100  # A diverged run's perplexity is drawn here, since matplotlib's ticks overflow near 1e300.
_GREY = "#6e7781"  # Readable on a light page and on a dark one.
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.color": _GREY,
    "font.size": 9,
    "axes.edgecolor": _GREY,
    "axes.labelcolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "legend.frameon": False,
}
_SVG = "http://www.w3.org/2000/svg"


@dataclass(frozen=True)
class Line:
    """One run's curve in a chart."""

    run: int  # Its number on the page, which decides its colour.
    name: str
    points: Sequence[Point]
    restarts: Sequence[int] = ()


def colour_of(run: int) -> str:
    return COLOURS[run % len(COLOURS)]


def is_dotted(run: int) -> bool:
    """Runs that share a colour with an earlier one are dotted."""
    return run >= len(COLOURS)


def short(value: float) -> str:
    """Format a number in few characters, such as 1.5M."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.4g}{suffix}"
    if 0 < abs(value) < 0.01:
        return f"{value:.3g}"
    return f"{value:.5g}"


def chart(title: str, unit: str, lines: Sequence[Line], may_be_log: bool = False, from_zero: bool = False) -> str:
    """Return an `<svg>` element, or nothing if no line has a point."""
    # Importing takes a second, which `oellm --help` should not pay.
    from matplotlib import style
    from matplotlib.figure import Figure

    lines = [line for line in lines if line.points]
    if not lines:
        return ""
    title = _printable(title)
    # "default" sets the user's matplotlibrc aside. The salt keeps the ids of two charts on one page apart.
    with style.context(["default", {**_STYLE, "svg.hashsalt": title}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figure = Figure(figsize=(5.6, 3.0))
        axes = figure.add_axes((0.14, 0.15, 0.83, 0.75))
        for line in lines:
            _draw(axes, line)
        _scale(axes, lines, unit, may_be_log, from_zero)
        axes.set_title(_clipped(title, 56))
        if 1 < len(lines) <= len(COLOURS):
            _add_legend(axes, lines)
        file = io.BytesIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=no_metadata)
    return _for_the_page(file.getvalue(), title, lines)


def _draw(axes: Axes, line: Line) -> None:
    """Each `gid` names a group in the SVG, which `_add_tooltips` finds."""
    colour = colour_of(line.run)
    steps = [point.step for point in line.points]
    ranges = [(point.value, point.low, point.high) for point in line.points]
    values, lows, highs = np.minimum(np.array(ranges, float), _LARGEST_VALUE).T
    has_markers = len(steps) <= MAX_MARKERS
    axes.plot(
        steps,
        values,
        color=colour,
        linestyle=":" if is_dotted(line.run) else "-",
        marker="o" if has_markers else "",
        gid=f"run-{line.run}",
    )
    if (lows < highs).any():
        if has_markers:
            axes.vlines(steps, lows, highs, color=colour, alpha=0.6)
        else:
            axes.fill_between(steps, lows, highs, color=colour, alpha=0.22, linewidth=0.8)  # Its edge shows a spike.
    for step in set(line.restarts):
        axes.axvline(step, color=colour, linestyle="--", linewidth=0.8, alpha=0.7, gid=f"restart-{line.run}-{step}")


def _scale(axes: Axes, lines: Sequence[Line], unit: str, may_be_log: bool, from_zero: bool) -> None:
    from matplotlib import ticker

    low = min(point.low for line in lines for point in line.points)
    high = max(point.high for line in lines for point in line.points)
    if may_be_log and low > 0 and high > 10 * low:
        axes.set_yscale("log")
        if high < 1000 * low:
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.minorticks_off()
        unit = f"{unit}, logarithmic"
    elif from_zero and high > 0:
        axes.set_ylim(min(0, low), 1.05 * high)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(nbins=7, integer=True, steps=(1, 2, 5, 10), min_n_ticks=1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: short(value))
    axes.set_xlabel("step")
    axes.set_ylabel(unit)
    axes.grid(axis="y", color=_GREY, alpha=0.2)


def _add_legend(axes: Axes, lines: Sequence[Line]) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], color=colour_of(line.run), ls=":" if is_dotted(line.run) else "-") for line in lines]
    # The names are set afterwards, because matplotlib before 3.10 drops a label that begins with an underscore.
    legend = axes.legend(handles, ["run"] * len(lines), loc="best", fontsize=8)
    for text, line in zip(legend.get_texts(), lines):
        text.set_text(_clipped(_printable(line.name), 40))


def _for_the_page(svg: bytes, title: str, lines: Sequence[Line]) -> str:
    """Add tooltips, and take out what a page with many charts cannot have: the XML prolog, and repeated ids."""
    ElementTree.register_namespace("", _SVG)
    ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")
    root = ElementTree.fromstring(svg)
    root.set("role", "img")
    root.set("aria-label", title)
    groups = {group.attrib.pop("id", ""): group for group in root.iter(f"{{{_SVG}}}g")}
    for line in lines:
        _add_tooltips(groups, line)
    for path in root.iter(f"{{{_SVG}}}path"):  # Six decimals would double the size of the page.
        path.set("d", re.sub(r"(\.\d\d)\d+", r"\1", path.get("d", "")).replace("  ", " "))
    return ElementTree.tostring(root, encoding="unicode")


def _add_tooltips(groups: dict[str, ElementTree.Element], line: Line) -> None:
    def add(element: ElementTree.Element, text: str) -> None:
        ElementTree.SubElement(element, f"{{{_SVG}}}title").text = _printable(text)

    curve = groups[f"run-{line.run}"]
    add(curve, line.name)
    for marker, point in zip(curve.findall(f".//{{{_SVG}}}use"), line.points):
        add(marker, f"{line.name}, step {point.step:,.0f}: {point.value:.6g}")
    for step in set(line.restarts):
        add(groups[f"restart-{line.run}-{step}"], f"{line.name}: restart at {step:,}")


def _printable(text: str) -> str:
    """A folder's name may hold characters that XML does not allow."""
    return "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in text)


def _clipped(text: str, length: int) -> str:
    """Keep the end, which is where the names of a sweep's runs differ."""
    if len(text) <= length:
        return text
    return "\N{HORIZONTAL ELLIPSIS}" + text[1 - length :]
