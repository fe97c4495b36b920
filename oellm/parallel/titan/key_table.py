"""Describe TorchTitan's job keys as data, so that the login node can check a job without torch.

`python -m oellm.parallel.titan.key_table` rewrites the committed table.
"""

from __future__ import annotations

import dataclasses
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtitan.config import JobConfig

TABLE = Path(__file__).parents[2] / "config/titan_keys.json"


def _describe(annotation: Any) -> dict[str, Any]:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return {"kind": "str", "choices": list(members)}
    if origin is list:
        return {"kind": str(annotation)}
    if origin is None:
        return {"kind": annotation.__name__}
    # A union: its first member is the widest in every case (`float | int`, `list[str] | str`).
    return _describe(members[0]) | ({"optional": True} if type(None) in members else {})


def describe_keys(section: Any = None, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    section = section or JobConfig()
    for field in dataclasses.fields(section):
        default = getattr(section, field.name)
        if dataclasses.is_dataclass(default):
            yield from describe_keys(default, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, _describe(field.type) | {"default": default}


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(facts)}" for name, facts in describe_keys()]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
