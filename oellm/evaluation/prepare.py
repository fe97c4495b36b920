"""Download the published benchmarks, and store each as text in the form that a user's own file has."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oellm.data.text.hub import download
from oellm.errors import RunError
from oellm.evaluation.tasks import PUBLISHED, Task
from oellm.files import FORMAT_VERSION, drafted
from oellm.hub.download import HubError


def prepare(name: str, folder: Path) -> Task:
    """A benchmark that is there already is left as it is."""
    source, path = PUBLISHED[name], folder / f"{name}.jsonl"
    if not path.exists():
        files = _download(name)
        folder.mkdir(parents=True, exist_ok=True)
        origin = {"revision": _commit_of(files[0]), "format_version": FORMAT_VERSION}
        try:
            lines = [json.dumps({**record_of(name, row), **origin}) for file in files for row in _rows(file)]
            with drafted(path) as draft:
                draft.write_text("".join(f"{line}\n" for line in lines))
                Task(name, source.protocol, draft).items()
        except (KeyError, ValueError) as error:
            raise RunError(f"{source.repository} no longer has the columns that oellm knows: {error!r}.") from None
    return Task(name, source.protocol, path)


def _download(name: str) -> list[Path]:
    source = PUBLISHED[name]
    try:
        return download(source.repository, source.subset, source.split)
    except HubError as error:
        raise HubError(error.reason, f"The hub did not give {source.repository}.") from None


def _commit_of(file: Path) -> str | None:
    """The hub's cache keeps a file under snapshots/COMMIT."""
    return next((folder.name for folder in file.parents if folder.parent.name == "snapshots"), None)


def _rows(file: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    if file.suffix == ".parquet":
        yield from parquet.read_table(file).to_pylist()
    else:
        yield from map(json.loads, filter(bytes.strip, file.read_bytes().splitlines()))


def record_of(name: str, row: dict[str, Any]) -> dict[str, Any]:
    """With lm-evaluation-harness's prompts."""
    if name == "hellaswag":
        context = _without_markup(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")
        choices, answer = [_without_markup(ending) for ending in row["endings"]], int(row["label"])
    elif name == "piqa":
        context, choices, answer = f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]], row["label"]
    elif name.startswith("arc_"):
        context, choices = f"Question: {row['question']}\nAnswer:", row["choices"]["text"]
        answer = row["choices"]["label"].index(row["answerKey"])
    else:
        column = "text" if name == "lambada" else "page"
        return {column: row[column]}
    return {"context": context, "choices": choices, "answer": answer}


def _without_markup(text: str) -> str:
    """HellaSwag's WikiHow items carry marks such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")
