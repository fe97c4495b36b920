"""A metric over any number of steps, in bounded memory."""

from __future__ import annotations

from dataclasses import dataclass

MAX_POINTS = 500  # About the width of a chart in pixels. It must be even.


@dataclass(frozen=True)
class Point:
    """A value with its range: the extremes of the steps whose mean it is, or a score's standard error."""

    step: float
    value: float
    low: float
    high: float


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

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._bucket_size = 1

    def add(self, step: int, value: float) -> None:
        new = _Bucket(count=1, step_sum=step, value_sum=value, low=value, high=value)
        if self._buckets and self._buckets[-1].count < self._bucket_size:
            self._buckets[-1] = self._buckets[-1].joined(new)
            return
        if len(self._buckets) == MAX_POINTS:
            pairs = zip(self._buckets[::2], self._buckets[1::2])
            self._buckets = [first.joined(second) for first, second in pairs]
            self._bucket_size *= 2
        self._buckets.append(new)

    @property
    def points(self) -> list[Point]:
        return [bucket.point() for bucket in self._buckets]
