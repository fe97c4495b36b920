"""From the folders and prefixes that a user names to the token files in them, in order."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oellm.data.indexed import bin_path, idx_path
from oellm.data.manifest import MANIFEST, is_unfinished, read_manifest
from oellm.errors import UserError


def find_files(paths: Sequence[str], allow_empty: bool = False) -> tuple[list[Path], dict[Path, dict[str, Any]]]:
    """The prefixes, and the manifests that list any of them."""
    prefixes: list[Path] = []
    manifests, manifest_in = {}, functools.cache(_short_manifest)
    for name in paths:
        path = Path(name).expanduser().absolute()
        if path.suffix in (".bin", ".idx") and path.is_file():
            path = path.with_suffix("")
        is_pair = bin_path(path).exists() or idx_path(path).exists()
        if not is_pair and not path.is_dir():
            advice = " `oellm tokenize` turns text into token files." if path.exists() else ""
            raise UserError(f"{path} is neither a folder nor the prefix of a .bin and an .idx file.{advice}")
        folder = path.parent if is_pair else path
        manifest = manifest_in(folder)
        found = [path] if is_pair else _chunks_in(folder, manifest)
        if not found and not allow_empty:
            raise UserError(f"{folder} has no .bin and .idx files. `oellm tokenize` writes them.")
        if manifest and (not is_pair or path.name in manifest["chunks"]):
            manifests[folder] = manifest
        prefixes += found
    real_folder = functools.cache(Path.resolve)
    for twice, count in Counter(real_folder(prefix.parent) / prefix.name for prefix in prefixes).most_common(1):
        if count > 1:
            raise UserError(f"{twice} is named twice. To see it more often, give it a weight in data.sources.")
    return prefixes, manifests


def _short_manifest(folder: Path) -> dict[str, Any] | None:
    """Without the list of inputs, which may be long and would travel to every rank."""
    if is_unfinished(folder):
        raise UserError(f"{folder} is unfinished. Run the command that writes it again, with every shard.")
    manifest = read_manifest(folder)
    return manifest and {**manifest, "inputs": None, "chunks": {chunk["name"]: chunk for chunk in manifest["chunks"]}}


def _chunks_in(folder: Path, manifest: dict[str, Any] | None) -> list[Path]:
    names = {path.stem for path in folder.iterdir() if path.suffix in (".bin", ".idx") and path.name[0] != "."}
    chunks = {name for name in names if name.startswith("chunk_")}
    if manifest:
        listed = list(manifest["chunks"])
        if strangers := chunks - set(listed):
            raise UserError(f"{folder / min(strangers)} is not in {MANIFEST}. Move it to a folder of its own.")
        return [folder / name for name in listed]
    if not chunks and (folder / "chunks").is_dir():  # Titan-OELLM puts the validation files beside it.
        raise UserError(f"{folder} has no chunks itself. Did you mean {folder / 'chunks'}?")
    if not chunks and len(names) > 1:  # Such a folder often holds the validation files too.
        raise UserError(f"{folder} has no chunk_* files. Name the prefixes to read, such as {folder / min(names)}.")
    in_order = sorted(chunks or names, key=lambda name: (re.sub(r"[0-9]+", lambda n: n[0].zfill(20), name), name))
    return [folder / name for name in in_order]
