"""Lists the records that `--skip-bad` left out, and refuses a job in which they are too many."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

from oellm.data.text.inputs import Input, Span
from oellm.data.text.options import SKIPPED
from oellm.data.text.readers import is_misread, misread_error, record_word
from oellm.files import FORMAT_VERSION

SHOWN_SKIPS = 5


def list_skipped(work: Path, chunks: dict[str, list[Span]], receipts: dict[str, Any]) -> list[str]:
    """Write every skipped record with its number in the whole file, and return the first few in words."""
    shown: list[str] = []
    first_reasons: dict[Input, str] = {}
    records_so_far: Counter[Input] = Counter()
    with (work / SKIPPED).open("w") as listing:
        for name, spans in chunks.items():
            before = []  # For each span, the records of its file in earlier spans.
            for span, done in zip(spans, receipts[name]["spans"]):
                before.append(records_so_far[span.input])
                records_so_far[span.input] += done["records"]
            with (work / f"{name}.skipped").open() as lines:
                for span_number, record, reason, *in_archive in map(json.loads, lines):
                    file = spans[span_number].input
                    member, word = in_archive or ("", record_word(file.format))
                    number = before[span_number] + record
                    entry = {"format_version": FORMAT_VERSION, "path": str(file.path), word: number, "reason": reason}
                    if member:
                        entry["member"] = member
                    listing.write(json.dumps(entry) + "\n")
                    first_reasons.setdefault(file, reason)
                    if len(shown) < SHOWN_SKIPS:
                        shown.append(f"{file.path / member}, {word} {number}: {reason}")
    _refuse_misread(chunks, receipts, first_reasons)
    return shown


def _refuse_misread(chunks: dict[str, list[Span]], receipts: dict[str, Any], first_reasons: dict[Input, str]) -> None:
    """Judge the files of several chunks, and all files together. A worker judges those that it reads whole."""
    texts: Counter[Input] = Counter()
    faults: Counter[Input] = Counter()
    for name, spans in chunks.items():
        receipt = receipts[name]
        # A receipt of the first release has no counts. It is kept only if nothing was skipped.
        counts = receipt.get("counts") or [(done["records"], 0) for done in receipt["spans"]]
        for span, (text_count, fault_count) in zip(spans, counts):
            texts[span.input] += text_count
            faults[span.input] += fault_count
    for file, reason in first_reasons.items():
        if is_misread(texts[file], faults[file]):
            raise misread_error(file.path, texts[file], faults[file], reason)
    if is_misread(sum(texts.values()), sum(faults.values())):
        file, reason = next(iter(first_reasons.items()))
        what = f"{file.path} and {len(first_reasons) - 1:,} more file(s)"
        raise misread_error(what, sum(texts.values()), sum(faults.values()), reason)


def paths_with_skips(output: Path) -> set[str]:
    if not (output / SKIPPED).exists():
        return set()
    with (output / SKIPPED).open() as lines:
        return {json.loads(line)["path"] for line in lines}
