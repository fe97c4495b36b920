"""What benchmarks share: results, repeats, and the time and memory of a process."""

import json
import statistics
import sys
import time
from typing import NamedTuple

from tests.support.commands import run

REPEATS = 3
SCALE = 10
# Ten times the data leaves the processor's caches, so each document costs a little more.
SCALE_ALLOWANCE = 1.5

# A child inherits the peak memory of its parent, so a small process stands between.
_WATCH = """
import json, resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(json.dumps([time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024]))
"""


class Result(NamedTuple):
    measure: str
    ours: str
    baseline: str = ""
    target: str = ""
    holds: bool = True

    def __str__(self):
        verdict = f"  [{self.target}: {'holds' if self.holds else 'MISSED'}]" if self.target else ""
        return f"{self.measure}: {self.ours}{self.baseline and f'; {self.baseline}'}{verdict}"


class Cost(NamedTuple):
    seconds: float
    peak_mb: float  # Of the largest process.


def cost_of(command):
    return Cost(*json.loads(run([sys.executable, "-c", _WATCH, *command], timeout=3600).stdout))


def seconds_of(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(*trials, repeats=REPEATS):
    """Each trial returns a number or a `Cost`. They take turns, so that a busy moment hits them alike."""
    outcomes = zip(*([trial() for trial in trials] for _ in range(repeats)))
    return [
        Cost(*map(statistics.median, zip(*each))) if isinstance(each[0], Cost) else statistics.median(each)
        for each in outcomes
    ]


def scaling(measure, small, large, memory_limit=SCALE):
    time_ratio, memory_ratio = large.seconds / small.seconds, large.peak_mb / small.peak_mb
    return Result(
        f"{measure}, {SCALE} times the size",
        f"{small.seconds:.2f} to {large.seconds:.2f} s ({time_ratio:.1f}x)",
        f"{small.peak_mb:,.0f} to {large.peak_mb:,.0f} MB ({memory_ratio:.1f}x)",
        f"time within {SCALE * SCALE_ALLOWANCE:g}x, memory within {memory_limit:g}x",
        time_ratio <= SCALE * SCALE_ALLOWANCE and memory_ratio <= memory_limit,
    )
