"""A job key: the values that it admits, from TOML and from the command line, and the rules that hold for it."""

from __future__ import annotations

import enum
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import tomli

from oellm.errors import suggestion

NONE = "None"  # TOML has no null, so this word clears an optional key in a file and in a flag alike.
_LARGEST = 2**63
_TRUTH = {"true": True, "false": False}
_WANTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "a string",
    "paths": "a path or a list of paths",
    "weights": "a table of source names and weights",
    "list[int]": "a list of whole numbers",
    "list[float]": "a list of numbers",
    "patterns": "a pattern or a list of patterns",
    "list[str]": "a list of strings",
    "list[list[str]]": "a list of lists of strings",
    "literal": "a number, true or false, a string, or a list of those",
    "tables": "an array of tables, each headed by the key in double brackets",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # The second kind stands for bytes of an argument that are not UTF-8.


def show(value: Any) -> str:
    """A value as the user would type it."""
    if value is None:
        return NONE
    return json.dumps(value, default=str, ensure_ascii=False)


def show_keys(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {show(value)}" for name, value in values.items())


def spelt_as(word: str, names: Collection[str]) -> str:
    """The name that `word` is but for its letter case, or else `word`."""
    if word in names:
        return word
    for name in names:
        if name.casefold() == word.casefold():
            return name
    return word


class Affects(enum.Enum):
    """What a key has a bearing on."""

    RESULT = enum.auto()  # What the model learns.
    INITIAL_WEIGHTS = enum.auto()  # The same, but only in a run that loads no weights.
    LENGTH = enum.auto()  # How long the run is.
    MACHINE = enum.auto()  # Speed and memory. It changes at most the order of sums.
    RECORDS = enum.auto()  # What is saved, scored and shown.


class MayChange(enum.Enum):
    """When a key may have another value than in the checkpoint that a job starts from.

    A key that may change in one case may also change in the cases that are listed after it.
    """

    ON_RESUME = enum.auto()
    IN_A_BRANCH = enum.auto()
    WITH_WEIGHTS_ALONE = enum.auto()  # In a branch that takes nothing but the weights.
    NEVER = enum.auto()


class Kept(enum.Enum):
    """When a key that a job leaves open takes its value from the checkpoint that the job starts from."""

    ALWAYS = enum.auto()
    WITH_THE_STEP = enum.auto()  # It counts from the parent's first step, so a branch of weights alone starts anew.
    ON_RESUME = enum.auto()  # It concerns the run's own folder or dashboards.
    IN_A_BRANCH_THAT_FITS = enum.auto()  # It splits the model, and a branch may have the ranks for the same split.
    NEVER = enum.auto()


@dataclass(frozen=True)
class Switch:
    """The key that turns a feature on. While it is off, the feature's own keys have no effect."""

    key: str
    reason: str  # It ends the sentence "... has no effect".
    on: tuple[Any, ...] = ()  # The values that turn it on. Empty: any that is true, and not in `off`.
    off: tuple[Any, ...] = ()
    set_by: tuple[str, ...] = ()  # The keys with which a user decides it, where they are not just `key`.
    or_key: str | None = None  # Another key that turns it on, with the same values.

    def is_on(self, value: Any) -> bool:
        if isinstance(value, list):
            return any(self.is_on(item) for item in value)
        if self.on:
            return value in self.on
        return bool(value) and value not in self.off


@dataclass(frozen=True)
class Key:
    """A key of the job file.

    The defaults of the rules are the strictest, so a new key that states none is never changed or ignored unnoticed.
    `convert` and `parse` raise ValueError with the rest of a sentence that starts with the key.
    """

    name: str
    kind: str
    default: Any
    help: str = ""

    # Its values.
    optional: bool = False
    choices: tuple[str, ...] = ()
    admits_dotted_name: bool = False  # Beside its choices, a class's name such as `torch.optim.SGD`.
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    path: bool = False  # It names files or folders.
    columns: tuple[Key, ...] = ()  # The keys of each table, for the kind "tables".

    # Its default.
    is_chosen_later: bool = False  # Unset, it gets its value from the flavor, the device or the number of ranks.
    by_device: Mapping[str, Any] | None = field(default=None, compare=False)  # Its value on "cuda" and on "cpu".
    first_default: Any = None  # Its default in the first release, if that differed.

    # When it counts.
    model: str | None = None  # The only `model.name` that has it.
    shared_by: str | None = None  # The other model has it too, once that key is set.
    needs: tuple[Switch, ...] = ()
    # Whoever writes this key expects its feature, so a job that forgets the switch is refused and not just warned.
    # The fields of `Shape` are always treated so.
    is_demand: bool = False

    # What it does to a run.
    affects: Affects = Affects.RESULT
    may_change: MayChange = MayChange.NEVER
    kept: Kept = Kept.ALWAYS
    replaced_by: tuple[str, ...] = ()  # A job that writes one of these keys does not keep this one.
    shapes_compiled_code: bool = True
    is_replayed: bool = True  # `oellm reproduce` gives it the run's value, and not its default.

    @property
    def decides_result(self) -> bool:
        """The run's length does not count here, since it may grow."""
        return self.affects in (Affects.RESULT, Affects.INITIAL_WEIGHTS)

    @property
    def names_files(self) -> bool:
        return self.path or any(column.path for column in self.columns)

    def convert(self, value: Any) -> Any:
        if self.optional and value in (None, NONE):
            return None
        try:
            converted = _as_kind(self.kind, value)
        except TypeError:
            raise ValueError(f"must be {_WANTED[self.kind]}, not {show(value):.200}.{self._advice(value)}") from None
        if self.columns:
            return [self._convert_table(number, table) for number, table in enumerate(converted, 1)]
        if self.choices:
            return self._choose(converted)
        if self.kind in ("int", "float"):
            self._check_range(converted)
        return converted

    def parse(self, words: list[str]) -> Any:
        """Convert the words that follow a flag."""
        text = " ".join(words)
        if self.optional and text == NONE:
            return None
        if self.kind == "tables":
            raise ValueError("can be set in the job file only.")
        if self.kind in ("paths", "list[str]"):
            return self.convert([item for item in text.split(",") if item])
        if self.kind in ("list[int]", "list[float]"):
            return self.convert([_number(item) for item in text.replace(",", " ").split()])
        if self.kind == "literal":
            return self.convert(_literal(text))
        if self.kind == "bool":
            return self.convert(_TRUTH.get(text.lower(), text))
        if self.kind in ("int", "float"):
            return self.convert(_number(text))
        return self.convert(text)

    def _choose(self, word: str) -> str:
        if self.admits_dotted_name and "." in word and all(part.isidentifier() for part in word.split(".")):
            return word
        choice = spelt_as(word, self.choices)
        if choice not in self.choices:
            allowed = ", ".join(self.choices)
            if self.admits_dotted_name:
                allowed += ", or a dotted name such as torch.optim.SGD"
            raise ValueError(f"must be one of {allowed}, not {show(word)}.{suggestion(word, self.choices)}")
        return choice

    def _advice(self, value: Any) -> str:
        if self.kind == "str" and type(value) in (int, float):
            return " Put it in quotes."
        if self.kind in ("int", "float") and type(value) in (int, float) and abs(value) >= _LARGEST:
            return " It is too large."
        if self.kind in ("int", "float") and isinstance(value, str) and _number(value) != value:
            return " Leave the quotes out."
        return ""

    def _check_range(self, value: float) -> None:
        if self.minimum is not None and value < self.minimum:
            raise ValueError(f"must be at least {self.minimum}, not {value}.")
        if self.maximum is not None and value > self.maximum:
            raise ValueError(f"must be at most {self.maximum}, not {value}.")
        if self.above is not None and value <= self.above:
            raise ValueError(f"must be above {self.above}, not {value}.")
        if self.below is not None and value >= self.below:
            raise ValueError(f"must be below {self.below}, not {value}.")

    def _convert_table(self, number: int, table: dict[str, Any]) -> dict[str, Any]:
        columns = {column.name: column for column in self.columns}
        converted = {}
        for spelling, value in table.items():
            name = spelling.replace("-", "_")
            entry = f"entry {number}"
            if name not in columns:
                raise ValueError(f"{entry} has the unknown key {name}. Its keys are {', '.join(columns)}.")
            if name in converted:
                raise ValueError(f"{entry}: {name} is set twice, in two spellings. Remove one.")
            try:
                converted[name] = columns[name].convert(value)
            except ValueError as error:
                raise ValueError(f"{entry}: {name} {error}") from None
        for name, column in columns.items():
            if name not in converted and not column.optional:
                raise ValueError(f"entry {number} needs the key {name}.")
        return {name: converted[name] for name in columns if converted.get(name) is not None}


def _number(text: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _literal(text: str) -> Any:
    """A flag's value as TOML reads it. Text needs no quotes, and a list of several items no brackets."""
    try:
        return tomli.loads(f"value = {text}")["value"]
    except tomli.TOMLDecodeError:
        if "," in text:
            return [_literal(item.strip()) for item in text.strip("[]()").split(",") if item]
        return _TRUTH.get(text.lower(), _number(text))


def _as_kind(kind: str, value: Any) -> Any:
    """`value` as that kind. Raises TypeError if it is of another."""
    is_number = type(value) in (int, float) and abs(value) < _LARGEST and math.isfinite(value)
    if kind == "any":
        return value
    if kind == "int" and is_number and value == int(value):  # 1e4 is a float to TOML and a count to people.
        return int(value)
    if kind == "float" and is_number:
        return float(value)
    if kind == "bool" and isinstance(value, bool):
        return value
    if kind == "str" and isinstance(value, str) and not _NOT_TEXT.search(value):
        return value
    if kind == "literal" and isinstance(value, list):
        return _as_kind("list[literal]", value)
    if kind == "literal" and isinstance(value, (bool, int, float, str)):
        return value
    if kind == "table" and isinstance(value, dict):
        return value
    if kind in ("paths", "patterns"):
        if isinstance(value, str):
            value = [value]
        return [text for text in _as_kind("list[str]", value) if text]
    if kind == "weights":
        return {name: _as_kind("float", weight) for name, weight in _as_kind("table", value).items()}
    if kind == "tables":
        return _as_kind("list[table]", value)
    if kind.startswith("list[") and isinstance(value, list):
        item_kind = kind.removeprefix("list[").removesuffix("]")
        return [_as_kind(item_kind, item) for item in value]
    raise TypeError
