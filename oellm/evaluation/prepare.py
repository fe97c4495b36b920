"""Download the published benchmarks, and store each as text in the form that a user's own file has."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from oellm.data.text.hub import download
from oellm.errors import RunError
from oellm.evaluation.tasks import PUBLISHED, Task
from oellm.files import FORMAT_VERSION, drafted
from oellm.hub.download import HubError


def prepare(name: str, folder: Path) -> Task:
    """Store a published benchmark in `folder`, unless it is there already."""
    source = PUBLISHED[name]
    path = folder / f"{name}.jsonl"
    if path.exists():
        return Task(name, source.protocol, path)

    try:
        files = download(source.repository, source.subset, source.split)
    except HubError as error:
        raise HubError(error.reason, f"The hub did not give {source.repository}.") from None
    folder.mkdir(parents=True, exist_ok=True)
    origin = {"revision": _commit_of(files[0]), "format_version": FORMAT_VERSION}
    try:
        records = [_record_of(name, example) | origin for file in files for example in _examples(file)]
        with drafted(path) as draft:
            draft.write_text("".join(f"{json.dumps(record)}\n" for record in records))
            Task(name, source.protocol, draft).items()  # Only a file that can be read back is kept.
    except (KeyError, ValueError) as error:
        raise RunError(f"{source.repository} no longer has the columns that oellm knows: {error!r}.") from None
    return Task(name, source.protocol, path)


def _commit_of(file: Path) -> str | None:
    """The hub's cache keeps a file under snapshots/COMMIT."""
    for folder in file.parents:
        if folder.parent.name == "snapshots":
            return folder.name
    return None


def _examples(file: Path) -> list[dict[str, Any]]:
    from pyarrow import parquet

    if file.suffix == ".parquet":
        return parquet.read_table(file).to_pylist()
    return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]


def _record_of(name: str, example: dict[str, Any]) -> dict[str, Any]:
    """Turn an example of a published dataset into a line of our file, with lm-evaluation-harness's prompt."""
    if name == "hellaswag":
        context = f"{example['activity_label']}: {example['ctx_a']} {example['ctx_b'].capitalize()}"
        return {
            "context": _without_markup(context),
            "choices": [_without_markup(ending) for ending in example["endings"]],
            "answer": int(example["label"]),
        }
    if name == "piqa":
        return {
            "context": f"Question: {example['goal']}\nAnswer:",
            "choices": [example["sol1"], example["sol2"]],
            "answer": example["label"],
        }
    if name.startswith("arc_"):
        return {
            "context": f"Question: {example['question']}\nAnswer:",
            "choices": example["choices"]["text"],
            "answer": example["choices"]["label"].index(example["answerKey"]),
        }
    if name == "lambada":
        return {"text": example["text"]}
    return {"page": example["page"]}


def _without_markup(text: str) -> str:
    """HellaSwag's WikiHow items carry marks such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")
