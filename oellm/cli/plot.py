"""Curves drawn in plain ASCII, which survives every terminal and log file."""

from __future__ import annotations

from collections.abc import Sequence


def curve(values: Sequence[float], title: str, first_step: int = 1, width: int = 64, height: int = 12) -> str:
    """Plot one value per step, from `first_step` on. A column spans all the values that fall into it."""
    low, high = min(values), max(values)
    if low == high:
        low = high - 1
        height = 1
    rows = [[" "] * width for _ in range(height)]
    for column in range(width):
        first = column * len(values) // width
        covered = values[first : max(first + 1, (column + 1) * len(values) // width)]
        top = round((high - max(covered)) / (high - low) * (height - 1))
        bottom = round((high - min(covered)) / (high - low) * (height - 1))
        for row in range(top, bottom + 1):
            rows[row][column] = "*"
    lines = [title]
    for number, cells in enumerate(rows):
        level = low + (high - low) * (1 - number / max(height - 1, 1))
        lines.append(f"{level:10.3g} |{''.join(cells).rstrip()}")
    left_label = f"step {first_step:,}"
    last_step = first_step + len(values) - 1
    lines.append(f"{'':10} +{'-' * width}")
    lines.append(f"{'':10}  {left_label}{last_step:>{width - len(left_label)},}")
    return "\n".join(lines)
