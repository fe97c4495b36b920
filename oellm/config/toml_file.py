"""Read TOML as editors save it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import Any

import tomli

from oellm.config.toml_lines import Lines, find_lines, statements
from oellm.errors import UserError

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
_AFTER_EQUALS = r"^[^=]*=\s*"
# What the faulty line looks like, and the cure. The first match counts.
_SLIPS = (
    ("[\u2018\u2019\u201c\u201d\u201e]", 'Type straight quotes (") in place of the curly ones.'),
    ("[\u00a0\u200b\u202f]", "Type a plain space in place of the invisible character."),
    (rf"{_AFTER_EQUALS}<", "Fill the placeholder in."),
    (rf"{_AFTER_EQUALS}(True|False|TRUE|FALSE)\b", "Write true and false in lower case."),
    (rf"{_AFTER_EQUALS}-?\d+(,\d| \d|\.\d+\.\d)", "Write numbers as 0.5, 10000, 10_000 or 1e4."),
    (rf"{_AFTER_EQUALS}(-?\.\d|-?\d+\.(?!\d))", "A decimal point needs a digit on both sides."),
    (rf'{_AFTER_EQUALS}"[^"]*\\', "A text with backslashes needs single quotes."),
    (rf"{_AFTER_EQUALS}(?!true|false)[A-Za-z/~$.]", "Put text in quotes."),
    (r"^\s*```", "Remove the Markdown fence."),
    (r"^\s*[\w.-]+\s*:", "Write key = value."),
)


def read_toml(path: Path) -> dict[str, Any]:
    return _parse(path, read_text(path))


def read_settings(path: Path) -> tuple[dict[str, Any], Lines]:
    """For a file that people edit, whose mistakes are reported by line."""
    text = read_text(path)
    return _parse(path, text), find_lines(text)


def read_text(path: Path) -> str:
    """Without byte-order marks, which files that were joined have in the middle too, and with Unix line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MB, so it is hardly a settings file.")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    text = re.sub("^\ufeff+", "", re.sub("\r\n?", "\n", text), flags=re.MULTILINE)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: this has zero bytes, as UTF-16 does. Save the file as UTF-8.")
    return text


def _parse(path: Path, text: str) -> dict[str, Any]:
    too_deep = f"{path} nests names or brackets more than {MAX_DEPTH} deep, so it is hardly a settings file."
    try:
        document = tomli.loads(text)
    except RecursionError:
        raise UserError(too_deep) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {_explain(str(error), text)}") from None
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        if any(isinstance(value, int) and value.bit_length() > 1024 for value in level):  # Python would not print it.
            raise UserError(f"{path} has a number with hundreds of digits. TOML's end at 2^63.")
        nests = (value for value in level if isinstance(value, (dict, list)))
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]
    if level:
        raise UserError(too_deep)
    return document


def _explain(problem: str, text: str) -> str:
    if place := re.search(r"\(at line (\d+), column \d+\)$", problem):
        line = text.split("\n")[int(place[1]) - 1]
    elif problem.endswith("(at end of document)"):
        number, line = max(statements(text))
        problem = f"{problem[:-1]}, in what begins on line {number})"
    else:
        return f"{problem}."
    if problem.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        return f"{problem}. It is given twice: keep one."
    cure = next((cure for sign, cure in _SLIPS if re.search(sign, line[:1000])), "")
    return f"{problem}. {cure}".rstrip()
