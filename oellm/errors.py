"""The failures that the command line reports without a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


class LeftToImage(str):
    """The warning about a check that needs torch, which this Python lacks. The image is then asked to make it."""


class UserError(Exception):
    """A mistake that the user can correct. The message names the file, the key or line, and the remedy."""

    exit_code = 2


class JobError(UserError):
    """A mistake in one key of a job. `unreadable` has the paths or hub names that it gave, if opening them failed."""

    def __init__(self, message: str, key: str = "", unreadable: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.key = key
        self.unreadable = unreadable


class NodeError(UserError):
    """This machine is unfit for the job. A submitted run then continues on other nodes."""


class RunError(Exception):
    """Work that was asked for correctly and failed all the same."""

    exit_code = 1


class DivergenceError(RunError):
    """Training has diverged, and would again. `record` is the `divergence` of status.json."""

    def __init__(self, message: str, record: dict[str, Any]) -> None:
        super().__init__(message)
        self.record = record


def error_of_exit_code(exit_code: int, message: str) -> Exception:
    """The error to raise for an `oellm` child process that ended with this code."""
    if exit_code == UserError.exit_code:
        return UserError(message)
    return RunError(message)


def first_line(error: Exception) -> str:
    """The first line of a library's message, which may be a page long."""
    return str(error).strip().split("\n")[0]


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to a message, empty when nothing in `known` is close to `word`."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    if not close:
        return ""
    return f" Did you mean {by_lower_case[close[0]]}?"
