"""Lengths of time, as Slurm writes them and as people read them."""

from __future__ import annotations

import re

FORMS = "MINUTES, HH:MM:SS or D-HH:MM:SS"
_MAX_SECONDS = 2**31 - 1  # Slurm counts in an int, and would read more as some other time.
GROWTH = 4


def parse_duration(text: str) -> int | None:
    """Read a time of Slurm as seconds. Anything else gives None, `UNLIMITED` and `INVALID` included."""
    match = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text.strip())
    if not match:
        return None
    parts = [int(part) for part in match[2].split(":")]
    # After days the first number counts hours. Without them it counts minutes, unless there are three.
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units))
    return seconds if seconds <= _MAX_SECONDS else None


def for_slurm(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    clock = f"{rest // 3600:02}:{rest % 3600 // 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def next_limit(seconds: int, longest: int) -> int:
    """Give the time limit that follows one which was too short. A wrong estimate then costs few waits in the queue."""
    return max(seconds, min(GROWTH * seconds, longest))


def in_words(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    if minutes < 60:
        return f"{minutes} min"
    if minutes >= 48 * 60:
        return f"{seconds / 86400:.3g} days"
    if minutes % 60 == 0:
        return f"{minutes // 60} h"
    return f"{minutes // 60} h {minutes % 60} min"
