"""On which line of a TOML file each key stands. tomli reads every statement, and keeps no places itself."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tomli

_MAX_NAME = 300  # A header is stored again with each of its keys.
# Strings and comments, which hide brackets and line ends. A string may lack its end, which keeps the scan linear.
_PIECE = re.compile(
    r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"{0,5}'
    r"|'''.*?(?:'{3,5}|\Z)"
    r'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
    r"|'[^'\n]*'?"
    r"|#[^\n]*|[][{}\n]",
    re.DOTALL,
)


@dataclass(frozen=True)
class Lines:
    """By dotted name, in any spelling. The tables of an array are numbered from 1, as in `storage.2.path`."""

    numbers: dict[str, list[int]] = field(default_factory=dict)

    def of(self, name: str) -> str:
        """The end of a message. What lies inside a value has that value's line."""
        name = name.replace("-", "_")
        while name and name not in self.numbers:
            name = name.rpartition(".")[0]
        if not name:
            return ""
        first, *others = self.numbers[name]
        return f" (lines {first} and {others[0]})" if others else f" (line {first})"


def statements(text: str) -> Iterator[tuple[int, str]]:
    """Each header or assignment, with the number of its first line."""
    start, line, depth = 0, 1, 0
    for piece in _PIECE.finditer(text):
        depth += (piece[0] in ("[", "{")) - (piece[0] in ("]", "}"))
        if piece[0] == "\n" and depth <= 0:
            yield line, text[start : piece.end()]
            start, line = piece.end(), line + text.count("\n", start, piece.end())
    if text[start:]:
        yield line, text[start:]


def find_lines(text: str) -> Lines:
    """`text` is valid TOML."""
    lines, table = Lines(), ""
    entries: Counter[str] = Counter()
    for number, statement in statements(text):
        if statement.lstrip()[:1] in ("", "#"):
            continue
        is_header = statement.lstrip().startswith("[")
        name = "" if is_header else table
        value: Any = tomli.loads(statement)
        while isinstance(value, dict) and len(value) == 1:
            if is_header and name in entries:
                name += f".{entries[name]}"
            ((key, value),) = value.items()
            name = f"{name}.{key}".removeprefix(".").replace("-", "_")[:_MAX_NAME]
        if is_header and isinstance(value, list):
            lines.numbers.setdefault(name, [number])
            entries[name] += 1
            name += f".{entries[name]}"
        lines.numbers.setdefault(name, []).append(number)
        table = name if is_header else table
    return lines
