"""One `tokenize` job: claim the output folder, make the missing chunks, and publish the manifest."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections import Counter
from typing import Any

from oellm import console
from oellm.data.corpus import verify_files
from oellm.data.manifest import MANIFEST, chunk_name, read_manifest, write_manifest
from oellm.data.output import claim, refusal, require_same
from oellm.data.text.chunk import Settings, read_receipt, record_word
from oellm.data.text.inputs import Input, Span, share_out
from oellm.data.text.options import SKIPPED
from oellm.data.text.workers import make_chunks
from oellm.errors import UserError
from oellm.files import FORMAT_VERSION, locked, sha256_file

SHOWN_SKIPS = 5


def tokenize(
    inputs: list[Input], settings: Settings, cores: int, shard: tuple[int, int] = (0, 1)
) -> dict[str, Any] | None:
    """The manifest, or None while other shards have chunks to make. The last shard to end writes it."""
    chunks = {chunk_name(n): spans for n, spans in enumerate(share_out(inputs, settings.chunk_bytes))}
    own = dict(list(chunks.items())[shard[0] :: shard[1]])
    request = _request(inputs, settings)
    try:
        if not (settings.output / MANIFEST).exists():
            manifest = _finish_job(settings, request, chunks, own, cores, is_alone=shard[1] == 1)
            if manifest or not (settings.output / MANIFEST).exists():
                return manifest
    except (FileNotFoundError, UserError):
        # Another shard may just have published the folder and removed the work folder under us.
        if not (settings.output / MANIFEST).exists():
            raise
    return _confirm_finished(settings, request, own, is_first_shard=shard[0] == 0)


def _request(inputs: list[Input], settings: Settings) -> dict[str, Any]:
    """All that decides the bytes written, apart from the content of the inputs."""
    return {
        "command": "tokenize",
        "inputs": [[str(file.path), file.format] for file in inputs],
        "tokenizer": [settings.tokenizer.digest, settings.tokenizer.rules_digest],
        "eos_id": settings.eos_id,
        "bos_id": settings.bos_id,
        "text_key": settings.reading.text_key,
        "text_unit": settings.reading.text_unit,
        "validation_fraction": settings.validation_fraction,
        "chunk_bytes": settings.chunk_bytes,
    }


def _finish_job(
    settings: Settings,
    request: dict[str, Any],
    chunks: dict[str, list[Span]],
    own: dict[str, list[Span]],
    cores: int,
    is_alone: bool,
) -> dict[str, Any] | None:
    output, work = settings.output, settings.work
    existed = output.exists()
    claim(output, request)
    try:
        missing = {name: spans for name, spans in own.items() if read_receipt(settings, name, spans) is None}
        if len(missing) < len(own):
            console.note(f"{len(own) - len(missing):,} of {len(own):,} chunks are done already.")
        if missing:
            make_chunks(settings, missing, cores)
        with locked(work / "lock"):
            receipts = {name: read_receipt(settings, name, spans) for name, spans in chunks.items()}
            finished = {name: receipt for name, receipt in receipts.items() if receipt}
            return _publish(settings, request, chunks, finished) if len(finished) == len(chunks) else None
    except BaseException:
        # With nothing to keep, leave no claim that would refuse the corrected command.
        if is_alone and not any(output.rglob("chunk_*[0-9].idx")):
            shutil.rmtree(work, ignore_errors=True)
            if not existed:
                with contextlib.suppress(OSError):
                    output.rmdir()
        raise


def _publish(
    settings: Settings, request: dict[str, Any], chunks: dict[str, list[Span]], receipts: dict[str, Any]
) -> dict[str, Any]:
    skips = _list_skipped(settings, chunks, receipts)
    by_part = {
        part: [{"name": name, **r["parts"][part]} for name, r in receipts.items() if part in r["parts"]]
        for part in settings.folders
    }
    if not any(by_part.values()):
        raise UserError("The inputs hold no text." + (f" The first record skipped: {skips[0]}." if skips else ""))
    for skip in skips:
        console.warn(f"skipped {skip}")

    inputs: dict[Input, list[dict[str, Any]]] = {}
    for name, spans in chunks.items():
        for span, done in zip(spans, receipts[name]["spans"]):
            inputs.setdefault(span.input, []).append(done)
    facts = {
        "dtype": settings.dtype,
        "tokenizer": settings.tokenizer.record(),
        "eos_id": settings.eos_id,
        "bos_id": settings.bos_id,
        "skipped_records": sum(receipt["skipped"] for receipt in receipts.values()),
        "empty_records": sum(receipt["empty"] for receipt in receipts.values()),
        "options": {key: request[key] for key in ("text_key", "text_unit", "validation_fraction", "chunk_bytes")},
        "inputs": [
            {"path": str(file.path), "format": file.format, "bytes": file.size, "spans": spans}
            for file, spans in inputs.items()
        ],
    }
    if facts["skipped_records"]:
        (settings.work / SKIPPED).replace(settings.output / SKIPPED)
    for part, folder in reversed(settings.folders.items()):  # The output's own manifest marks the end.
        folder.mkdir(exist_ok=True)
        published = {chunk["name"] for chunk in by_part[part]}
        for path in folder.glob("chunk_*"):  # Left from before an input was corrected.
            if path.stem not in published and (settings.work / f"{path.stem}.lock").exists():
                path.unlink()
        if not published:
            console.warn(f"No document fell into the {part} part. Change --validation-fraction.")
        manifest = write_manifest(folder, by_part[part], part=part, **facts)
    shutil.rmtree(settings.work, ignore_errors=True)
    return manifest


def _list_skipped(settings: Settings, chunks: dict[str, list[Span]], receipts: dict[str, Any]) -> list[str]:
    """Write every skipped record with its number in the whole file, and return the first few in words."""
    shown: list[str] = []
    records_so_far: Counter[Input] = Counter()
    with (settings.work / SKIPPED).open("w") as listing:
        for name, spans in chunks.items():
            before = []
            for span, done in zip(spans, receipts[name]["spans"]):
                before.append(records_so_far[span.input])
                records_so_far[span.input] += done["records"]
            with (settings.work / f"{name}.skipped").open() as lines:
                for span_number, record, reason in map(json.loads, lines):
                    file = spans[span_number].input
                    word, number = record_word(file.format), before[span_number] + record
                    entry = {"format_version": FORMAT_VERSION, "path": str(file.path), word: number}
                    listing.write(json.dumps({**entry, "reason": reason}) + "\n")
                    if len(shown) < SHOWN_SKIPS:
                        shown.append(f"{file.path}, {word} {number}: {reason}")
    return shown


def _confirm_finished(
    settings: Settings, request: dict[str, Any], own: dict[str, list[Span]], is_first_shard: bool
) -> dict[str, Any]:
    """Running a finished command again is no error, provided that it would write what is there."""
    output = settings.output
    manifest = read_manifest(output)
    if manifest is None or "options" not in manifest:
        raise refusal(output, "other token files")
    stored = {
        **manifest,
        **manifest["options"],
        "command": "tokenize",
        "inputs": [[file["path"], file["format"]] for file in manifest["inputs"]],
        "tokenizer": [manifest["tokenizer"]["digest"], manifest["tokenizer"]["rules_digest"]],
    }
    require_same(output, stored, request, "a finished job")
    checksums = {
        (file["path"], file["bytes"], span["start"]): span["sha256"]
        for file in manifest["inputs"]
        for span in file["spans"]
    }
    for span in (span for spans in own.values() for span in spans):
        file = span.input
        if checksums.get((str(file.path), file.size, span.start)) != sha256_file(file.path, span.start, span.end):
            raise refusal(output, f"the tokens of an earlier version of {file.path}")
    if is_first_shard:
        for folder in settings.folders.values():
            verify_files([str(folder)], allow_empty=True)
    shutil.rmtree(settings.work, ignore_errors=True)
    console.note(f"{output} is complete already.")
    return manifest
