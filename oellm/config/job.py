"""A job's settings by dotted key, with where each came from."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import tomli_w

from oellm.config.key import NONE
from oellm.config.schema import KEYS
from oellm.errors import UserError
from oellm.files import FORMAT_VERSION


class Job:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.values: dict[str, Any] = {name: copy.deepcopy(key.default) for name, key in KEYS.items()}
        self.origins: dict[str, str] = {}  # Only the keys that the user wrote.
        self.warnings: list[str] = []

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        assert name in self.values, name
        self.values[name] = value

    def wrote(self, name: str) -> bool:
        return name in self.origins

    def section(self, section: str) -> dict[str, Any]:
        prefix = f"{section}."
        return {name[len(prefix) :]: value for name, value in self.values.items() if name.startswith(prefix)}

    def error(self, name: str, problem: str) -> UserError:
        return UserError(self._about(name, problem))

    def warn(self, name: str, problem: str) -> None:
        self.warnings.append(self._about(name, problem))

    def warn_if_changed(self, name: str, reason: str) -> None:
        """For a key that other settings leave without effect."""
        if self[name] != KEYS[name].default:
            self.warn(name, f"has no effect {reason}.")

    def _about(self, name: str, problem: str) -> str:
        return f"{self.origins.get(name, self.path)}: {name} {problem}"

    def tables(self) -> dict[str, dict[str, Any]]:
        return {section: self.section(section) for section in (name.split(".")[0] for name in self.values)}

    def to_toml(self) -> str:
        """A job file that reads back as these settings."""
        tables = {
            section: {
                name: NONE if value is None else value
                for name, value in table.items()
                if value is not None or KEYS[f"{section}.{name}"].default is not None
            }
            for section, table in self.tables().items()
        }
        return tomli_w.dumps({"format_version": FORMAT_VERSION, **tables})
