"""Options for sbatch: read from a command line, and written as `#SBATCH` lines."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Optional

from oellm.errors import UserError

Options = dict[str, Optional[str]]  # By long name with its dashes. None for an option without a value.

SHORT = {
    "-A": "--account",
    "-C": "--constraint",
    "-G": "--gpus",
    "-H": "--hold",
    "-J": "--job-name",
    "-L": "--licenses",
    "-N": "--nodes",
    "-a": "--array",
    "-b": "--begin",
    "-c": "--cpus-per-task",
    "-d": "--dependency",
    "-e": "--error",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-q": "--qos",
    "-t": "--time",
    "-w": "--nodelist",
    "-x": "--exclude",
}
# These take no value, or take one only after `=`.
_BARE = {
    *("--contiguous", "--exclusive", "--hold", "--nice", "--no-kill", "--no-requeue", "--overcommit"),
    *("--oversubscribe", "--propagate", "--reboot", "--requeue", "--spread-job", "--use-min-nodes"),
    *("--parsable", "--quiet", "--test-only", "--verbose", "--wait"),
}


def long_form(word: str) -> list[str]:
    """`-N2` gives `--nodes=2`. Any other word stays as it is."""
    if word[:2] not in SHORT:
        return [word]
    if word in SHORT:
        return [SHORT[word]]
    return [f"{SHORT[word[:2]]}={word[2:]}"]


def take_option(words: list[str]) -> tuple[str, str | None]:
    """Remove the option that `words` begin with, and its value."""
    name, equals, value = words.pop(0).partition("=")
    if not re.fullmatch(r"--[a-z][a-z-]*", name):
        raise UserError(f"{name} is not an option of oellm. Give an option for sbatch in its long form.")
    if equals:
        return name, value
    if name in _BARE:
        return name, None
    if not words or words[0].startswith("--"):
        raise UserError(f"{name} is not an option of oellm. For sbatch, write it as {name}=VALUE.")
    return name, words.pop(0)


def from_list(arguments: Iterable[str]) -> Options:
    options: Options = {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        options[name] = value if equals else None
    return options


def as_arguments(options: Options) -> list[str]:
    return [name if value is None else f"{name}={value}" for name, value in options.items()]


def as_header(options: Options) -> list[str]:
    """sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing."""
    lines = []
    for name, value in options.items():
        if value is None:
            lines.append(f"#SBATCH {name}")
            continue
        if re.search(r"[\n\r]", value):
            raise UserError(f"The value of {name} has a line break, which a batch script cannot hold.")
        if not re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
            value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
        lines.append(f"#SBATCH {name}={value}")
    return lines
