"""A command line's job file and its `--section.key=value` flags, in all of TorchTitan's spellings."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oellm.config.foreign.keys import ALL_KEYS
from oellm.config.job import COMMAND_LINE
from oellm.config.key import NONE, Key, show
from oellm.config.known_keys import find_key
from oellm.errors import UserError

_COUNTS = re.compile(r"[0-9][0-9,._eE+]*")


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The job files, and the flags' values by key. Of two flags for one key, the later counts."""
    paths: list[str] = []
    flags: dict[str, Any] = {}
    waiting = deque(arguments)
    while waiting:
        argument = waiting.popleft()
        if not argument.startswith("--"):
            paths.append(argument)
        elif argument != "--":
            name, value = _read_flag(argument.removeprefix("--"), waiting)
            flags[name] = value
    named = flags.pop("job.config_file", None)
    if named:
        paths.append(named)
    return paths, flags


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={as_words(value)}" for name, value in settings.items()]


def as_words(value: Any) -> str:
    """A value as a flag takes it."""
    if isinstance(value, list):
        return ",".join(map(as_words, value))
    if isinstance(value, (str, Path)):
        return str(value)
    return show(value)


def _read_flag(flag: str, waiting: deque[str]) -> tuple[str, Any]:
    """The key and the value of a flag. A value that follows the flag is taken from `waiting`."""
    name, equals, text = flag.partition("=")
    name = name.replace("-", "_")
    affirmed = name.replace(".no_", ".")
    if not equals and affirmed != name and affirmed in ALL_KEYS and ALL_KEYS[affirmed].kind == "bool":
        return affirmed, False
    key = find_key(name, COMMAND_LINE)
    words = [text] if equals else []
    try:
        return name, key.parse(_take_words(key, words, waiting))
    except ValueError as error:
        raise UserError(f"{COMMAND_LINE}: {name} {error}") from None


def _take_words(key: Key, words: list[str], waiting: deque[str]) -> list[str]:
    """Move the arguments that are this flag's value from `waiting` to `words`."""
    if key.kind == "list[int]":
        while waiting and _COUNTS.fullmatch(waiting[0]):
            words.append(waiting.popleft())
    elif key.kind == "bool" and not words:
        if waiting and (waiting[0].lower() in ("true", "false") or waiting[0] == NONE):
            words.append(waiting.popleft())
    elif not words and waiting and not waiting[0].startswith("--"):
        words.append(waiting.popleft())
    if not words and key.kind in ("bool", "any", "literal"):
        words.append("true")
    if not words:
        raise ValueError(f"needs a value, as in --{key.name}=VALUE.")
    return words
