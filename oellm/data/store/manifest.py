"""`manifest.json`: what a folder of token files holds and what made it. It is written last."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oellm.errors import UserError
from oellm.files import read_json, require_known_format, write_record

MANIFEST = "manifest.json"
KIND = "oellm-tokens"
WORK_FOLDER = ".unfinished"  # Exists while a command is writing the folder, and after it was killed.
VALIDATION = "validation"  # The held-out documents, in a folder with a manifest of its own.
CACHE_FOLDER = ".oellm-cache"


def chunk_name(number: int) -> str:
    return f"chunk_{number:04d}"


def write_manifest(folder: Path, chunks: list[dict[str, Any]], **facts: Any) -> dict[str, Any]:
    totals = {count: sum(chunk[count] for chunk in chunks) for count in ("documents", "tokens")}
    manifest = {"kind": KIND, **totals, **facts, "chunks": chunks}
    for abandoned in folder.glob(f".{MANIFEST}.*.partial"):  # The caller holds the folder's lock.
        abandoned.unlink(missing_ok=True)
    write_record(folder / MANIFEST, manifest)
    return manifest


def is_unfinished(folder: Path) -> bool:
    owners = [folder, folder.parent] if folder.name == VALIDATION else [folder]
    return any((owner / WORK_FOLDER).exists() and not (owner / MANIFEST).exists() for owner in owners)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None for the files of other tools, which may have a `manifest.json` of their own."""
    path = folder / MANIFEST
    is_object = path.is_file() and not path.read_bytes().lstrip().startswith(b"[")
    manifest = read_json(path) if is_object else {}
    if manifest.get("kind") != KIND:
        return None
    require_known_format(path, manifest.pop("format_version", None))
    chunks, chunk_keys = manifest.get("chunks"), {"name", "bin_sha256", "idx_sha256"}
    tokenizer = manifest.get("tokenizer", "absent")
    if not (
        isinstance(chunks, list)
        and all(isinstance(chunk, dict) and isinstance(chunk.get(key), str) for chunk in chunks for key in chunk_keys)
        and isinstance(manifest.get("eos_id", "absent"), (int, type(None)))
        and (tokenizer is None or (isinstance(tokenizer, dict) and {"name", "digest"} <= tokenizer.keys()))
    ):
        raise UserError(f"{path} is damaged: entries are missing. Copy it again.")
    return manifest
