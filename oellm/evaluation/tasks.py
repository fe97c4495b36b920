"""The benchmarks and their files. Torch-free, so that `check` reads them on a login node."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from oellm.config.key import show
from oellm.errors import UserError, suggestion
from oellm.files import require_known_format, user_cache
from oellm.hub import gathered
from oellm.hub.cache import GATHER_INSTEAD

# The protocols: how a benchmark is turned into requests, and scored.
LAMBADA = "lambada"
WIKITEXT = "wikitext"
MULTIPLE_CHOICE = "multiple_choice"


class Published(NamedTuple):
    """Where lm-evaluation-harness takes the benchmark from."""

    protocol: str
    repository: str
    subset: str | None
    split: str


PUBLISHED = {
    "wikitext2": Published(WIKITEXT, "EleutherAI/wikitext_document_level", "wikitext-2-raw-v1", "test"),
    "wikitext103": Published(WIKITEXT, "EleutherAI/wikitext_document_level", "wikitext-103-raw-v1", "test"),
    "lambada": Published(LAMBADA, "EleutherAI/lambada_openai", "default", "test"),
    "hellaswag": Published(MULTIPLE_CHOICE, "Rowan/hellaswag", None, "validation"),
    "arc_easy": Published(MULTIPLE_CHOICE, "allenai/ai2_arc", "ARC-Easy", "test"),
    "arc_challenge": Published(MULTIPLE_CHOICE, "allenai/ai2_arc", "ARC-Challenge", "test"),
    "piqa": Published(MULTIPLE_CHOICE, "baber/piqa", None, "validation"),
}
_RESERVED = ("model", "step", "seq_len", "dtype")  # They stand beside the benchmarks' names in a result.
_FORMS = {
    LAMBADA: '{"text": "A passage and its last word"}',
    WIKITEXT: '{"page": "An article"}',
    MULTIPLE_CHOICE: '{"context": "...", "choices": ["...", "..."], "answer": 0}',
}
_TITLE = re.compile(r"^(?= ?= [^=\n][^\n]* = ?$)", re.MULTILINE)  # Before an article: " = Title = ".


class Question(NamedTuple):
    """An item of a multiple-choice benchmark. `answer` is an index of `choices`."""

    context: str
    choices: list[str]
    answer: int


@dataclass(frozen=True)
class Task:
    """A benchmark's file, of which only the first `limit` items count."""

    name: str
    protocol: str
    path: Path
    limit: int | None = None

    def items(self) -> list[Any]:
        """Read the items: texts, or for multiple choice a `Question` each."""
        text = _read_text(self.path)
        if self.protocol == WIKITEXT and _TITLE.match(text.lstrip(" \n")):  # As WikiText is published.
            items: list[Any] = [page for page in _TITLE.split(text) if page.strip()]
        else:
            items = list(self._records(text))
        if not items:
            raise UserError(f"{self.path} is empty. Each line must be like {_FORMS[self.protocol]}.")
        return items[: self.limit]

    def revision(self) -> str | None:
        """Return the commit on the hub that `prepare` took the file from. Each of its lines names it."""
        with self.path.open("rb") as file:
            found = re.search(rb'"revision": "([0-9a-f]{40})"', file.readline())
        return found[1].decode() if found else None

    def _records(self, text: str) -> Iterator[Any]:
        for number, line in enumerate(text.split("\n"), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                if not isinstance(record, dict):
                    raise ValueError("this is not a JSON object")
                require_known_format(self.path, record.get("format_version", 1))
                item = _item(self.protocol, record)
            except json.JSONDecodeError as error:
                raise self._line_error(number, f"this is not JSON ({error.msg})") from None
            except (ValueError, RecursionError) as error:
                raise self._line_error(number, str(error)) from None
            yield item

    def _line_error(self, number: int, problem: str) -> UserError:
        return UserError(f"{self.path}, line {number}: {problem}. Each line must be like {_FORMS[self.protocol]}.")


def benchmarks_folder(chosen: str | Path | None) -> Path:
    if chosen:
        return Path(chosen).expanduser().absolute()
    return user_cache() / "benchmarks"


def folder_with(names: Sequence[str], chosen: str | Path | None) -> Path:
    """Return the usual folder, or the gathered one if only that has these benchmarks. Without names, any will do."""
    folder = benchmarks_folder(chosen)
    if _holds(folder, names):
        return folder
    copy = gathered.part(gathered.BENCHMARKS)
    if copy and _holds(copy, names):
        return copy
    return folder


def prepared_in(folder: Path) -> list[str]:
    return [name for name in PUBLISHED if (folder / f"{name}.jsonl").is_file()]


def _holds(folder: Path, names: Sequence[str]) -> bool:
    prepared = set(prepared_in(folder))
    return bool(prepared) and prepared.issuperset(names)


def require_published(name: str) -> Published:
    if name not in PUBLISHED:
        raise UserError(f'There is no benchmark "{name}", only {", ".join(PUBLISHED)}.{suggestion(name, PUBLISHED)}')
    return PUBLISHED[name]


def prepared_task(name: str, folder: Path, limit: int | None) -> Task:
    protocol = require_published(name).protocol
    path = folder / f"{name}.jsonl"
    if not path.is_file():
        raise UserError(
            f"{path} does not exist. Run `oellm benchmarks prepare {name} --output {folder}` on a node with a network. "
            f"{GATHER_INSTEAD}"
        )
    return Task(name, protocol, path, limit)


def own_questions(path: Path, limit: int | None) -> Task:
    if path.stem in _RESERVED:
        raise UserError(f"{path}: a file gives its benchmark its name, and {path.stem} is taken. Rename it.")
    return Task(path.stem, MULTIPLE_CHOICE, path, limit)


def require_distinct(tasks: Sequence[Task]) -> None:
    seen: dict[str, Task] = {}
    for task in tasks:
        other = seen.setdefault(task.name, task)
        if other is not task:
            raise UserError(f"{other.path} and {task.path} would both be reported as {task.name}. Keep one of them.")


def _read_text(path: Path) -> str:
    if not path.is_file():
        if Path(f"{path}.idx").exists():
            raise UserError(f"{path} names token files, and benchmarks need text. `oellm benchmarks prepare` gets it.")
        problem = "is not a file" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Correct the path.")
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Unpack the file, or save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _item(protocol: str, record: dict[str, Any]) -> str | Question:
    """Return the item of one line. Raises ValueError, with half a sentence."""
    if protocol == WIKITEXT:
        return _text(_field(record, "page"), "page")
    if protocol == LAMBADA:
        text = _text(_field(record, "text"), "text")
        context, _, last_word = text.rpartition(" ")
        if not context.strip() or not last_word.strip():
            raise ValueError("text must end in a space and a word, after at least one other word")
        return text
    return _question(record)


def _question(record: dict[str, Any]) -> Question:
    context = _field(record, "context")
    choices = _field(record, "choices")
    answer = _field(record, "answer")
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError("choices must be a list of at least two texts")
    if isinstance(answer, bool) or answer not in range(len(choices)):  # 1.0 counts: pandas writes that.
        raise ValueError(f"answer must be a number from 0 to {len(choices) - 1}, not {show(answer)}")
    context = _text(context, "context", may_be_empty=True)
    choices = [_text(choice, "each choice", may_be_empty=True) for choice in choices]
    return Question(context, choices, int(answer))


def _field(record: dict[str, Any], key: str) -> Any:
    if key not in record:
        raise ValueError(f"the key {key} is missing")
    return record[key]


def _text(value: Any, name: str, may_be_empty: bool = False) -> str:
    if may_be_empty and value == "":
        return value
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} must be a text, not {show(value)[:40]}")
    value.encode()  # Half of a surrogate pair raises a ValueError here, and would raise a TypeError in the tokenizer.
    return value
