"""The working copy that `translate` rewrites step by step."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from oellm.config.foreign.keys import ALL_KEYS
from oellm.config.job import COMMAND_LINE
from oellm.config.schema import KEYS
from oellm.errors import UserError


@dataclass
class Draft:
    """A table of keys, some of which are still another project's. `name in draft` says whether one is written."""

    written: dict[str, Any]
    origins: dict[str, str]  # A key that has been taken stays here, for messages.
    defaults: dict[str, Any] = field(default_factory=dict)  # They leave a key open, so a begun run keeps its own value.
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, table: Mapping[str, Any], origin: str) -> Draft:
        return cls(copy.deepcopy(dict(table)), dict.fromkeys(table, origin))

    def overridden_by(self, other: Draft) -> Draft:
        return Draft(
            {**self.written, **other.written},
            {**self.origins, **other.origins},
            {**self.defaults, **other.defaults},
            [*self.notes, *other.notes],
        )

    def __contains__(self, name: str) -> bool:
        return name in self.written

    def __getitem__(self, name: str) -> Any:
        if name in self.written:
            return self.written[name]
        return self.defaults.get(name, ALL_KEYS[name].default)

    def is_flag(self, name: str) -> bool:
        return self.origins.get(name) == COMMAND_LINE

    def is_changed(self, name: str) -> bool:
        """Whether the key is written with another value than its default."""
        return name in self and self[name] != ALL_KEYS[name].default

    def take(self, name: str) -> Any:
        """Remove another project's key, and return its value or its default."""
        return self.written.pop(name, ALL_KEYS[name].default)

    def forget(self, name: str) -> None:
        """Make one of our keys open, as if it had not been written."""
        self.written.pop(name, None)
        self.origins.pop(name, None)

    def read_as(self, theirs: str, ours: Mapping[str, Any]) -> None:
        """Set our keys as if they were written where the key `theirs` is."""
        for name, value in ours.items():
            self.written[name] = self.converted(theirs, name, value)
            self.origins[name] = self.origins[theirs]

    def converted(self, theirs: str, ours: str, value: Any) -> Any:
        """`value` as our key admits it. A mistake is reported under the name that the user wrote."""
        try:
            return KEYS[ours].convert(value)
        except ValueError as error:
            raise self.error(theirs, str(error)) from None

    def note(self, name: str, problem: str) -> None:
        self.notes.append(f"{self.origins[name]}: {name} {problem}")

    def error(self, name: str, problem: str) -> UserError:
        return UserError(f"{self.origins[name]}: {name} {problem}")
