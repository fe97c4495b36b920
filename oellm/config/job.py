"""A job's settings by dotted key, with where each came from."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import glob
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from oellm.config.key import NONE, Key
from oellm.config.placeholders import require_filled_in, require_plain_path
from oellm.config.schema import DECLARED_LATER, KEYS
from oellm.errors import JobError, UserError
from oellm.files import FORMAT_VERSION
from oellm.hub.cache import folder_to_bind

Settings = TypeVar("Settings")
COMMAND_LINE = "command line"


class Project(enum.Enum):
    """The project that a job file was written for. The keys that the file leaves open have its defaults."""

    OELLM = "oellm"
    TITAN_OELLM = "Titan-OELLM"
    TORCHTITAN = "TorchTitan"


@dataclass(frozen=True)
class Source:
    """What kind of file a job was read from."""

    project: Project = Project.OELLM
    has_stock_model: bool = False  # It names a model of TorchTitan, as a file of Titan-OELLM may too.
    is_dump: bool = False  # A run of Titan-OELLM wrote it, so it means what ran.
    lists_every_key: bool = False  # oellm wrote it, so that a key stands in it says nothing of what the user wants.
    lies_in_a_run: bool = False  # It is a run's config.toml or its submitted job, so it may be anybody's.

    @property
    def is_foreign(self) -> bool:
        return self.project is not Project.OELLM

    @property
    def is_titan_oellm(self) -> bool:
        return self.project is Project.TITAN_OELLM


@dataclass(frozen=True)
class Inherited:
    """What a job takes from the checkpoint that it resumes or branches from."""

    path: Path | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # All that the checkpoint stores.
    is_resuming: bool = False  # The checkpoint is the run's own, and not a parent's.
    keys: frozenset[str] = frozenset()  # Those that the job leaves open, and that have the checkpoint's value.


MARKS = ("is_titan_oellms", "is_stock", "lies_in_a_run")  # What a frozen copy must say of its original.


def _view(group: str, name: str) -> Any:
    def put(job: Job, value: Any) -> None:
        setattr(job, group, replace(getattr(job, group), **{name: value}))

    return property(lambda job: getattr(getattr(job, group), name), put)


class _Kept(set[str]):
    def __init__(self, job: Job) -> None:
        super().__init__(job.inherited.keys)
        self.job = job

    def add(self, name: str) -> None:
        self.job.kept = {*self, name}

    def remove(self, name: str) -> None:
        self.job.kept = {*self} - {name}


@dataclass
class Job:
    """A job's settings. Every `with_...` method returns a new job."""

    path: Path
    # A plug-in adds its own keys. Until then, `values` holds them unchecked.
    keys: dict[str, Key] = field(default_factory=lambda: dict(KEYS))
    values: dict[str, Any] = field(default_factory=lambda: {name: copy.copy(key.default) for name, key in KEYS.items()})
    origins: dict[str, str] = field(default_factory=dict)  # Of the keys that the user wrote: the file or COMMAND_LINE.
    source: Source = Source()
    inherited: Inherited = Inherited()
    notes: tuple[str, ...] = ()  # The warnings that loading gave.
    refused_unless_begun: tuple[UserError, ...] = ()  # Mistakes that a run may already have begun with.
    unsettled: Collection[str] | None = None  # After the plan, the open keys that only the image can settle.
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, path: Path, values: Mapping[str, Any], origins: Mapping[str, str], **fields: Any) -> Job:
        """The job that has these values, and the schema's defaults for all other keys."""
        return cls(path, origins=dict(origins), **fields)._with(values)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        assert name in self.values, name
        self.values[name] = value

    def with_values(self, values: Mapping[str, Any]) -> Job:
        """This job with values that oellm has settled. They do not count as written by the user."""
        assert values.keys() <= self.values.keys(), sorted(values.keys() - self.values.keys())
        return self._with(values)

    def with_defaults(self, names: Collection[str]) -> Job:
        """This job with these keys at their defaults, and no longer inherited."""
        defaults = {name: self.keys[name].default for name in names}
        inherited = replace(self.inherited, keys=self.inherited.keys - set(names))
        return self._with(defaults, inherited=inherited)

    def with_checkpoint(self, path: Path, settings: Mapping[str, Any], is_resuming: bool) -> Job:
        """This job as one that resumes or branches from that checkpoint. `with_inherited` takes values from it."""
        inherited = Inherited(path, copy.deepcopy(dict(settings)), is_resuming, self.inherited.keys)
        return self._with({}, inherited=inherited)

    def with_inherited(self, values: Mapping[str, Any]) -> Job:
        """This job with a checkpoint's values. No default is chosen for these keys any more."""
        inherited = replace(self.inherited, keys=self.inherited.keys | set(values))
        return self._with(values, inherited=inherited)

    def with_keys(self, keys: Iterable[Key]) -> Job:
        """This job with the keys that a plug-in or a layer declares: each value is checked, or takes its default."""
        declared = {key.name: key for key in keys}
        values = {}
        for name, key in declared.items():
            value = self.values.get(name, key.default)
            try:  # A flag's value stays text until its kind is known.
                values[name] = key.parse([value]) if isinstance(value, str) else key.convert(value)
            except ValueError as error:
                raise self.error(name, str(error)) from None
        return self._with(values, keys={**self.keys, **declared})

    def without(self, names: Collection[str]) -> Job:
        """This job without these keys of a plug-in or a layer."""
        inherited = replace(self.inherited, keys=self.inherited.keys - set(names))
        return replace(
            self,
            keys={name: key for name, key in self.keys.items() if name not in names},
            values={name: value for name, value in self.values.items() if name not in names},
            origins={name: origin for name, origin in self.origins.items() if name not in names},
            inherited=inherited,
        )

    def with_absolute_paths(self) -> Job:
        """The tokenizer is left alone: it may be a name on the hub."""
        changed = self._with({})
        changed.make_paths_absolute()
        return changed

    def as_planned(self, unsettled: Collection[str] = ()) -> Job:
        """This job with every key settled, but for those that only the image can settle."""
        return self._with({}, unsettled=frozenset(unsettled))

    def _with(self, values: Mapping[str, Any], **fields: Any) -> Job:
        fields = {"keys": dict(self.keys), "origins": dict(self.origins), **fields}
        return replace(self, values={**self.values, **copy.deepcopy(dict(values))}, **fields)

    def settings(self, kind: type[Settings], section: str, **others: Any) -> Settings:
        """The dataclass `kind`. Each field has the key of that name in `section`, unless `others` gives it."""
        names = [field.name for field in dataclasses.fields(kind) if field.name not in others]  # type: ignore[arg-type]
        return kind(**{name: self[f"{section}.{name}"] for name in names}, **others)

    def is_inherited(self, name: str) -> bool:
        return name in self.inherited.keys

    def unused(self, name: str, reason: str) -> list[str]:
        """The warning about a key that other settings leave without effect. There is none at its default."""
        if self[name] == self.keys[name].default or self.is_inherited(name):
            return []
        return [self.about(name, f"has no effect {reason}.")]

    # BEGIN of what goes once no caller changes a job.
    @property
    def kept(self) -> Any:
        return _Kept(self)

    @kept.setter
    def kept(self, names: Any) -> None:
        self.inherited = replace(self.inherited, keys=frozenset(names))

    stored = _view("inherited", "settings")
    kept_from = _view("inherited", "path")
    has_begun = _view("inherited", "is_resuming")
    is_resolved = _view("source", "lists_every_key")
    lies_in_a_run = _view("source", "lies_in_a_run")

    @property
    def is_titan_oellms(self) -> bool:
        return self.source.is_titan_oellm

    @is_titan_oellms.setter
    def is_titan_oellms(self, value: bool) -> None:
        if value:
            self.source = replace(self.source, project=Project.TITAN_OELLM)

    @property
    def is_stock(self) -> bool:
        return self.source.has_stock_model

    @is_stock.setter
    def is_stock(self, value: bool) -> None:
        if value:
            project = self.source.project if self.source.is_foreign else Project.TORCHTITAN
            self.source = replace(self.source, project=project, has_stock_model=True)

    # END of it.

    def wrote(self, name: str) -> bool:
        return name in self.origins

    def is_open(self, name: str) -> bool:
        """Whether a default may still be chosen. A run that has begun keeps the value that it began with."""
        return not self.wrote(name) and not self.is_inherited(name)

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
            if not name.startswith(("job.description", *DECLARED_LATER, *self._idle_sections())):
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

    def error(self, name: str, problem: str, unreadable: Sequence[str] = ()) -> JobError:
        return JobError(self.about(name, problem), name, unreadable)

    def warn(self, name: str, problem: str) -> None:
        self.warnings.append(self.about(name, problem))

    def warn_if_changed(self, name: str, reason: str) -> None:
        """For a key that other settings leave without effect."""
        if self[name] != self.keys[name].default and not self.is_inherited(name):
            self.warn(name, f"has no effect {reason}.")

    def about(self, name: str, problem: str) -> str:
        if self.is_inherited(name) and self.kept_from and not self.wrote(name):
            return f"{self.path}: {name}, which is kept from {self.kept_from}, {problem}"
        return f"{self.origins.get(name, self.path)}: {name} {problem}"

    def tables(self) -> dict[str, Any]:
        return as_tables(self.values)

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
        return tomli_w.dumps({**header, **as_tables(values)})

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


def as_tables(values: dict[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        functools.reduce(lambda table, section: table.setdefault(section, {}), sections, tables)[leaf] = value
    return tables
