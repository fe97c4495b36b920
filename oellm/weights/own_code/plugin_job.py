"""What a plug-in finds of the job in an exported model, where oellm is not installed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Job:
    """The settings of the run, without the paths of its machine."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def section(self, section: str) -> dict[str, Any]:
        prefix = f"{section}."
        return {name.removeprefix(prefix): value for name, value in self.values.items() if name.startswith(prefix)}

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{name} {problem}")


def key(name: str, *arguments: Any, **limits: Any) -> str:
    """The keys were checked when the model was trained, so only the name is left of a declaration."""
    return f"plugin.{name}"
