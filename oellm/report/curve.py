"""A metric over any number of steps, in bounded memory."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MAX_POINTS = 500  # About the width of a chart in pixels.


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)


@dataclass(frozen=True)
class Point:
    """A value with its range: the extremes of the steps whose mean it is, or a score's standard error."""

    step: float
    value: float
    low: float
    high: float


def smoothed(points: Sequence[Point], count: int) -> list[Point]:
    """Return at most `count` means of consecutive points, without their ranges."""
    size = max(1, math.ceil(len(points) / count))
    means = []
    for first in range(0, len(points), size):
        group = points[first : first + size]
        value = statistics.fmean(point.value for point in group)
        means.append(Point(statistics.fmean(point.step for point in group), value, value, value))
    return means


@dataclass(frozen=True)
class _Bucket:
    """Consecutive logged steps, which are drawn as one point."""

    count: int
    step_sum: float
    value_sum: float
    low: float
    high: float

    def joined(self, other: _Bucket) -> _Bucket:
        return _Bucket(
            count=self.count + other.count,
            step_sum=self.step_sum + other.step_sum,
            value_sum=self.value_sum + other.value_sum,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
        )

    def point(self) -> Point:
        return Point(self.step_sum / self.count, self.value_sum / self.count, self.low, self.high)


class Curve:
    """A curve that joins its points in pairs whenever it has too many. Each keeps its extremes, so spikes stay."""

    def __init__(self, max_points: int = MAX_POINTS) -> None:
        self._max_points = max_points  # It must be even.
        self._buckets: list[_Bucket] = []
        self._bucket_size = 1

    def add(self, step: int, value: float) -> None:
        new = _Bucket(count=1, step_sum=step, value_sum=value, low=value, high=value)
        if self._buckets and self._buckets[-1].count < self._bucket_size:
            self._buckets[-1] = self._buckets[-1].joined(new)
            return
        if len(self._buckets) == self._max_points:
            pairs = zip(self._buckets[::2], self._buckets[1::2])
            self._buckets = [first.joined(second) for first, second in pairs]
            self._bucket_size *= 2
        self._buckets.append(new)

    @property
    def points(self) -> list[Point]:
        return [bucket.point() for bucket in self._buckets]
