"""What a template leaves for its user to fill in."""

from __future__ import annotations

import os
import re

_PLACEHOLDER = re.compile(r"<\w[^<>/\n]{0,80}>|\bYOUR_[A-Z_]+")
_MAX_NAME_BYTES = 250  # A file system allows 255, and a prefix of token files gets an ending.
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def require_filled_in(text: str) -> None:
    """Like all here, raises ValueError with the rest of a sentence that starts with the key."""
    if placeholder := _PLACEHOLDER.search(text):
        raise ValueError(f"still has the placeholder {placeholder[0]}. Fill it in.")


def expand(text: str) -> str:
    """Variables and `~`."""
    require_filled_in(text)

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not os.environ.get(name):
            hint = " (at JSC, `jutil env activate -p PROJECT` sets it)" if name in ("SCRATCH", "PROJECT") else ""
            raise ValueError(f"uses ${name}, which is not set{hint}.")
        return os.environ[name]

    return _with_home(_VARIABLE.sub(value, text))


def require_plain_path(text: str) -> None:
    """For a path whose variables are not expanded: a run must not end up in a folder named `$SCRATCH`."""
    path = _with_home(text)
    for part in path.split("/"):
        if len(part.encode()) > _MAX_NAME_BYTES:
            raise ValueError(f"has a name of more than {_MAX_NAME_BYTES} bytes, which no file can have.")
        if _VARIABLE.fullmatch(part) and not os.path.exists(path):
            raise ValueError(f"has {part}, and a job file expands no variables. Write it out, or give it as a flag.")


def _with_home(text: str) -> str:
    path = os.path.expanduser(text)
    if path.startswith("~"):
        raise ValueError(f"starts with {path.split('/')[0]}, which is no user's home. Your own is ~/.")
    return path
