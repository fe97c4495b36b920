"""A job's settings by dotted key, with where each came from."""

from __future__ import annotations

import copy
import dataclasses
import functools
import glob
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from oellm.config.key import NONE, Key
from oellm.config.placeholders import require_filled_in, require_plain_path
from oellm.config.schema import KEYS
from oellm.config.toml_lines import Lines
from oellm.errors import UserError
from oellm.files import FORMAT_VERSION
from oellm.hub.cache import folder_to_bind

Settings = TypeVar("Settings")
COMMAND_LINE = "command line"
MARKS = ("is_titan_oellms", "is_stock", "lies_in_a_run")  # What a frozen copy must say of its original.


class Job:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.keys = dict(KEYS)  # A plug-in adds its own. Until then, `values` holds them unchecked.
        self.values: dict[str, Any] = {name: copy.deepcopy(key.default) for name, key in KEYS.items()}
        self.origins: dict[str, str] = {}  # Only the keys that the user wrote, under whichever name.
        self.kept: set[str] = set()  # Keys that the job leaves open, and that have a checkpoint's value.
        self.stored: dict[str, Any] = {}  # All settings of that checkpoint.
        self.kept_from: Path | None = None  # That checkpoint.
        self.has_begun = False  # That checkpoint is the run's own, and not a parent's.
        self.lines = Lines()
        self.is_titan_oellms = False  # It has that project's wiring lines.
        self.is_stock = False  # It is a file of stock TorchTitan.
        self.is_resolved = False  # oellm wrote it, as it writes a run's config.toml: it lists every key.
        self.lies_in_a_run = False  # It is a run's config.toml or its frozen job, so it may be anybody's.
        self.unsettled: set[str] | None = None  # After the plan, the open keys that only the image can settle.
        self.differences: list[str] = []  # Where the project that the file was written for did something else.
        self.warnings: list[str] = []

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        assert name in self.values, name
        self.values[name] = value

    def with_values(self, values: Mapping[str, Any]) -> Job:
        """This job with values that oellm has settled. They do not count as written by the user."""
        changed = copy.deepcopy(self)
        for name, value in values.items():
            changed[name] = value
        return changed

    def settings(self, kind: type[Settings], section: str) -> Settings:
        """The dataclass `kind`, with each field filled from the key of that name in `section`."""
        return kind(**{field.name: self[f"{section}.{field.name}"] for field in dataclasses.fields(kind)})  # type: ignore[arg-type]

    def wrote(self, name: str) -> bool:
        return name in self.origins

    def is_open(self, name: str) -> bool:
        """Whether a default may still be chosen. A run that has begun keeps the value that it began with."""
        return not self.wrote(name) and name not in self.kept

    def is_flag(self, name: str) -> bool:
        return self.origins.get(name) == COMMAND_LINE

    def section(self, section: str) -> dict[str, Any]:
        prefix = f"{section}."
        return {name[len(prefix) :]: value for name, value in self.values.items() if name.startswith(prefix)}

    def declare(self, key: Key) -> None:
        """Check the value that a plug-in's key was given, or fill its default in."""
        value = self.values.get(key.name, key.default)
        try:  # A flag's value stays text until its kind is known.
            self.values[key.name] = key.parse([value]) if isinstance(value, str) else key.convert(value)
        except ValueError as error:
            raise self.error(key.name, str(error)) from None
        self.keys[key.name] = key

    def require_filled_in(self) -> None:
        """Refuse what is left of a template. Not on loading, because a launcher may still replace it."""
        for name, key in self.keys.items():
            if not name.startswith(("job.description", "plugin.", *self._idle_sections())):
                try:
                    for text, is_path in _texts(key, self[name]):
                        require_filled_in(text)
                        if is_path:
                            require_plain_path(text)
                except ValueError as error:
                    raise self.error(name, str(error)) from None

    def _idle_sections(self) -> list[str]:
        sections = [] if self["benchmarks.enable"] else ["benchmarks."]
        # Unless the job says otherwise, naming a validation set turns validation on.
        if not self["validation.enable"] and (self.is_titan_oellms or not self.is_open("validation.enable")):
            sections.append("validation.")
        return sections

    def make_paths_absolute(self) -> None:
        """The tokenizer is left alone: it may be a name on the hub."""
        for name, key in self.keys.items():
            if key.path and self[name] and name != "model.tokenizer_path":
                is_one = isinstance(self[name], str)
                paths = [str(_absolute(path)) for path in ([self[name]] if is_one else self[name])]
                self[name] = paths[0] if is_one else paths

    def paths(self) -> list[Path]:
        """Every file or folder that the job reads or writes. A prefix of token files gives its folder."""
        self.require_filled_in()
        # The first two may be hub names.
        apart = ("model.tokenizer_path", "checkpoint.initial_load_path", *self._idle_sections())
        values = [self[name] for name, key in self.keys.items() if key.path and not name.startswith(apart)]
        values.append(self["checkpoint.initial_load_path"] and folder_to_bind(self["checkpoint.initial_load_path"]))
        values += [source["path"] for source in self["data.sources"]]
        if "validation." not in apart:
            values += [table.get("data_prefix") for table in self["validation.datasets"]]
        if self["model.tokenizer_path"] and Path(self["model.tokenizer_path"]).expanduser().exists():
            values.append(self["model.tokenizer_path"])
        if Path(self["metrics.save_tb_folder"]).is_absolute():  # Otherwise it lies in the run folder.
            values.append(self["metrics.save_tb_folder"])
        names = [name for value in values if value for name in ([value] if isinstance(value, str) else value)]
        paths = [_before_wildcards(_absolute(name)) for name in names]
        return list(dict.fromkeys(path.parent if Path(f"{path}.idx").exists() else path for path in paths))

    def error(self, name: str, problem: str) -> UserError:
        is_in_file = name in self.lines.numbers and not self.is_flag(name)
        return UserError(self.about(name, problem) + (self.lines.of(name) if is_in_file else ""))

    def warn(self, name: str, problem: str) -> None:
        self.warnings.append(self.about(name, problem))

    def warn_if_changed(self, name: str, reason: str) -> None:
        """For a key that other settings leave without effect."""
        if self[name] != self.keys[name].default and name not in self.kept:
            self.warn(name, f"has no effect {reason}.")

    def about(self, name: str, problem: str) -> str:
        if name in self.kept and self.kept_from and not self.wrote(name):
            return f"{self.path}: {name}, which is kept from {self.kept_from}, {problem}"
        return f"{self.origins.get(name, self.path)}: {name} {problem}"

    def tables(self) -> dict[str, Any]:
        return _nested(self.values)

    def to_toml(self) -> str:
        """A job file that reads back as these settings. What is still to be settled stays open in it."""
        values = {
            name: NONE if value is None else value
            for name, value in self.values.items()
            if value is not None or self.keys[name].default is not None or self._clears_kept_value(name)
        }
        header: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if self.unsettled is None:  # The job is not planned yet.
            header["open_keys"] = [name for name in values if self.is_open(name) and name != "job.dump_folder"]
            header |= {mark: True for mark in MARKS if getattr(self, mark)}
        elif self.unsettled:
            header["open_keys"] = sorted(self.unsettled)
        return tomli_w.dumps({**header, **_nested(values)})

    def _clears_kept_value(self, name: str) -> bool:
        """Left out of the file, the key would take a checkpoint's value."""
        return self.wrote(name) and (self.unsettled is None or self.stored.get(name) is not None)


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # Path's own method raises for an unknown user.


def _before_wildcards(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists() or not glob.has_magic(str(place)))


def _texts(key: Key, value: Any) -> Iterator[tuple[str, bool]]:
    """Each text in a value, and whether it is a path."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            yield item, key.path
        for column in key.columns:
            yield from _texts(column, item.get(column.name))


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        functools.reduce(lambda table, section: table.setdefault(section, {}), sections, tables)[leaf] = value
    return tables
