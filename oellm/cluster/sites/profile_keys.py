"""The tables of a profile's file: their spellings, their base, and the checks of each key."""

from __future__ import annotations

import re
from dataclasses import MISSING, fields
from typing import Any

from oellm.cluster.image.stacks import STACKS
from oellm.cluster.slurm.durations import FORMS, parse_duration
from oellm.config.key import Key, show
from oellm.config.placeholders import require_filled_in
from oellm.config.toml_file import read_toml
from oellm.errors import suggestion
from oellm.places import PROFILES

CONTINUATIONS = ("requeue", "chain", "none")
GROUPS = ("partitions", "qos")  # Tables of named tables.
_CHOICES = {
    "architecture": ("x86_64", "aarch64"),
    "stack": tuple(STACKS),
    "compression": ("gzip", "zstd"),
    "continue_by": CONTINUATIONS,
    "interactive": ("srun", "salloc", "idev"),
}
_PATTERNS = {
    "variables": (r"[A-Za-z_]\w*=.*", "NAME=value"),
    "environment": (r"[A-Za-z_]\w*=.*", "NAME=value"),
    "options": (r"--[a-z][a-z-]*(=.*)?", "long sbatch options, such as --mem=4G"),
    "refused_options": (r"--[a-z][a-z-]*", "names of long sbatch options, such as --mem"),
    "binds": (r"/[^,:]*", "absolute paths without a comma or a colon"),
}


class KeyMistake(Exception):
    """A key of a profile is wrong. `key` is its dotted name, and `problem` the rest of a sentence about it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem


def in_one_spelling(document: dict[str, Any]) -> dict[str, Any]:
    """`["partitions.gpu"]` is `[partitions.gpu]`, and `-` in a key is `_`. The name of a partition stays as it is."""
    table: dict[str, Any] = {group: {} for group in GROUPS}
    for spelling, value in document.items():
        group, _, name = spelling.partition(".")
        if group not in GROUPS:
            _add_keys(table, {spelling: value}, "")
            continue
        members = {name: value} if name else value
        if not isinstance(members, dict):
            raise KeyMistake(group, f"must be written as [{group}.NAME] tables.")
        for member, keys in members.items():
            _add_keys(table[group].setdefault(member, {}), keys, f"{group}.{member}.")
    return table


def _add_keys(table: dict[str, Any], keys: Any, where: str) -> dict[str, Any]:
    if not isinstance(keys, dict):
        raise KeyMistake(where.rstrip("."), "must be a table.")
    for spelling, value in keys.items():
        name = spelling.replace("-", "_")
        if name in table:
            raise KeyMistake(where + name, "is set twice, in two spellings. Remove one.")
        table[name] = value
    return table


def over_its_base(table: dict[str, Any]) -> dict[str, Any]:
    """Lay a profile's keys over those of the shipped profile that it is `based_on`."""
    if "based_on" not in table:
        return table
    base_name = table.pop("based_on")
    shipped = {file.stem: file for file in PROFILES.glob("*.toml")}
    if not isinstance(base_name, str) or base_name not in shipped:
        raise KeyMistake("based_on", f"must be one of {', '.join(sorted(shipped))}, not {show(base_name)}.")
    base = in_one_spelling(read_toml(shipped[base_name]))
    for group in GROUPS:
        corrected = {name: {**base[group].get(name, {}), **keys} for name, keys in table[group].items()}
        table[group] = {**base[group], **corrected}
    return {**base, **table}


def build_each(kind: Any, tables: Any, key: str) -> list[Any]:
    if not isinstance(tables, list):
        raise KeyMistake(key, f"must be written as [[{key}]] tables.")
    return [build(kind, keys, f"{key}.{number}.") for number, keys in enumerate(tables, 1)]


def build(kind: Any, keys: Any, where: str, **settled: Any) -> Any:
    """Check a table against the fields of the dataclass `kind`, and make one. `where` is the table's dotted prefix."""
    known = {f.name: f for f in fields(kind) if f.name not in settled}
    values = {}
    for name, value in _add_keys({}, keys, where).items():
        if name not in known:
            raise KeyMistake(where + name, f"is not a key of a profile.{suggestion(name, known)}")
        value_kind = known[name].type.removesuffix(" | None")
        least = 0 if name == "gpus_per_node" else 1
        if name == "default_qos" and isinstance(value, str):
            value = [value]
        try:
            values[name] = Key(name, value_kind, None, choices=_CHOICES.get(name, ()), minimum=least).convert(value)
            check_form(name, values[name])
        except ValueError as error:
            raise KeyMistake(where + name, str(error)) from None
    for name, declared in known.items():
        if name not in values and declared.default is MISSING and declared.default_factory is MISSING:
            raise KeyMistake(where + name, "is missing.")
    return kind(**values, **settled)


def check_form(name: str, value: Any) -> None:
    """Raise a ValueError for a text, or a text in a list, that is not of the form which the key `name` takes."""
    items = value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, str):
            _check_text(name, item)


def _check_text(name: str, text: str) -> None:
    if "\n" in text or "\r" in text:
        raise ValueError("must not hold a line break.")
    if name == "hostnames":
        require_filled_in(text.replace("(?P<", ""))  # A named group is no placeholder.
        try:
            re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f'must list regular expressions, and "{text}" is none: {error}.') from None
    elif name not in ("output_dir", "do"):  # These ask the user to complete them.
        require_filled_in(text)
    if name.endswith("_time") and not parse_duration(text):
        raise ValueError(f'must be {FORMS}, not "{text}".')
    if name in _PATTERNS:
        pattern, expected = _PATTERNS[name]
        if not re.fullmatch(pattern, text):
            raise ValueError(f'must list {expected}, not "{text}".')
