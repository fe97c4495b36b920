"""Finds the token files behind the folders, prefixes and patterns that a user names, in order."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Optional

from oellm.data.store.indexed import bin_path, idx_path
from oellm.data.store.manifest import MANIFEST, is_unfinished, read_manifest
from oellm.data.store.splits import ALL_SPLITS, TRAIN, in_split, splits_of
from oellm.data.store.walk import fixed_part, identity, is_pattern, matches, natural_order, walk
from oellm.errors import UserError

_SUFFIXES = (".bin", ".idx")
_COMPARED_BYTES = 1 << 16

_ManifestIn = Callable[[Path], Optional[dict[str, Any]]]


def find_files(
    paths: Sequence[str], allow_empty: bool = False, split: str = TRAIN
) -> tuple[list[Path], dict[Path, dict[str, Any]]]:
    """Return the prefixes of the `.bin` and `.idx` pairs, and by folder the manifests that list any of them.

    Where the files of a folder or a pattern are named as several splits, those of `split` are taken.
    """
    prefixes: list[Path] = []
    manifest_in = functools.cache(_short_manifest)
    for path in _without_second_halves([Path(name).expanduser().absolute() for name in paths]):
        if _is_pair(path):
            found = [path]
        elif path.is_dir():
            found = _in_folder(path, manifest_in, split)
            if not found and not allow_empty:
                raise UserError(f"{path} has no .bin and .idx files. `oellm tokenize` writes them.")
        elif is_pattern(path) and not path.exists():
            found = _matching(path, manifest_in, split)
        else:
            advice = " `oellm tokenize` turns text into token files." if path.exists() else ""
            raise UserError(f"{path} is neither a folder nor the prefix of a .bin and an .idx file.{advice}")
        prefixes += found
    _refuse_repeats(prefixes)
    manifests = {}
    for prefix in prefixes:
        manifest = manifest_in(prefix.parent)
        if manifest and prefix.name in manifest["chunks"]:
            manifests[prefix.parent] = manifest
    return prefixes, manifests


def _refuse_repeats(prefixes: list[Path]) -> None:
    real_folder = functools.cache(Path.resolve)
    counts = Counter(real_folder(prefix.parent) / prefix.name for prefix in prefixes)
    for prefix, count in counts.items():
        if count > 1:
            raise UserError(f"{prefix} is named twice. To see it more often, give it a weight in data.sources.")


def _is_pair(prefix: Path) -> bool:
    return bin_path(prefix).exists() or idx_path(prefix).exists()


def _without_second_halves(paths: list[Path]) -> list[Path]:
    """Turn names of files into prefixes. A pair may be named by both files, as a shell expands `shards/*`."""
    named = set(paths)
    paths = [path for path in paths if not (path.suffix == ".idx" and path.with_suffix(".bin") in named)]
    return [path.with_suffix("") if path.suffix in _SUFFIXES and path.is_file() else path for path in paths]


def _short_manifest(folder: Path) -> dict[str, Any] | None:
    """Read a folder's manifest without the list of inputs, which may be long and would travel to every rank."""
    if is_unfinished(folder):
        raise UserError(f"{folder} is unfinished. Run the command that writes it again, with every shard.")
    manifest = read_manifest(folder)
    if manifest is None:
        return None
    return {**manifest, "inputs": None, "chunks": {chunk["name"]: chunk for chunk in manifest["chunks"]}}


def _in_folder(top: Path, manifest_in: _ManifestIn, split: str) -> list[Path]:
    """Return a folder's prefixes. Its subfolders are searched too, unless it holds chunks or a single pair."""
    chunks_in = functools.cache(lambda folder: _chunks_in(folder, manifest_in(folder)))
    chunks = chunks_in(top)
    if chunks is not None:
        return chunks
    if (top / "chunks").is_dir():  # Titan-OELLM puts the validation files and the chunks' origin beside it.
        raise UserError(f"{top} has no chunks itself. Did you mean {top / 'chunks'}?")
    own = _pairs_among(list(top.iterdir()))
    if len(own) == 1:
        (own_split,) = splits_of([own[0].relative_to(top)])
        if (own_split or TRAIN) == split:
            return own
    found: list[Path] = []
    for folder, files in walk(top, stops_at=lambda folder: chunks_in(folder) is not None):
        chunks = chunks_in(folder)
        found += _pairs_among(files) if chunks is None else chunks
    return _shards_of_split(top, sorted(found, key=natural_order), split)


def _matching(pattern: Path, manifest_in: _ManifestIn, split: str) -> list[Path]:
    paths = [path for suffix in ("", *_SUFFIXES) for path in matches(f"{pattern}{suffix}")]
    found = set(_pairs_among(paths))
    for folder in filter(Path.is_dir, paths):
        found.update(_in_folder(folder, manifest_in, split))
    if not found:
        raise UserError(f"{pattern} does not exist, and matches no .bin and .idx files.")
    return _shards_of_split(fixed_part(pattern), sorted(found, key=natural_order), split)


def _pairs_among(files: list[Path]) -> list[Path]:
    return list({path.with_suffix("") for path in files if path.suffix in _SUFFIXES and path.name[0] != "."})


def _chunks_in(folder: Path, manifest: dict[str, Any] | None) -> list[Path] | None:
    """Return a folder's chunks in order, or None if it has neither a manifest nor `chunk_*` files."""
    chunks = {prefix.name for prefix in _pairs_among(list(folder.iterdir())) if prefix.name.startswith("chunk_")}
    if manifest:
        listed = list(manifest["chunks"])
        if strangers := chunks - set(listed):
            raise UserError(f"{folder / min(strangers)} is not in {MANIFEST}. Move it to a folder of its own.")
        return [folder / name for name in listed]
    # Numbers are padded with zeros, which puts chunk_2 before chunk_10.
    in_order = sorted(chunks, key=lambda name: (re.sub(r"[0-9]+", lambda n: n[0].zfill(20), name), name))
    return [folder / name for name in in_order] or None


def _shards_of_split(top: Path, prefixes: list[Path], split: str) -> list[Path]:
    splits = splits_of([prefix.relative_to(top) for prefix in prefixes])
    present = sorted({name or TRAIN for name in splits})
    if len(present) > 1 and split != ALL_SPLITS:
        if split not in present:
            raise UserError(
                f"{top} holds the splits {' and '.join(present)}, and no {split} split. "
                f"Name the files to read, such as {prefixes[-1]}."
            )
        prefixes = list(itertools.compress(prefixes, in_split(top, splits, split)))
    prefixes = _without_links_to_each_other(prefixes)
    if split != ALL_SPLITS:
        _refuse_merged_copy(prefixes)
    return prefixes


def _without_links_to_each_other(prefixes: list[Path]) -> list[Path]:
    first_names: dict[object, Path] = {}
    for prefix in prefixes:
        first_names.setdefault(identity(bin_path(prefix)), prefix)
    return list(first_names.values())


def _refuse_merged_copy(prefixes: list[Path]) -> None:
    """Refuse the result of Megatron's `merge_datasets.py` beside its shards: it holds all of them again."""
    sizes = {prefix: bin_path(prefix).stat().st_size for prefix in prefixes if bin_path(prefix).exists()}
    if len(sizes) < 3:
        return
    largest = max(sizes, key=sizes.__getitem__)
    if sum(sizes.values()) != 2 * sizes[largest]:
        return

    def head(prefix: Path) -> bytes:
        with bin_path(prefix).open("rb") as file:
            return file.read(_COMPARED_BYTES)

    merged_head = head(largest)
    if any(merged_head.startswith(head(prefix)) for prefix in sizes if prefix != largest and sizes[prefix]):
        raise UserError(f"{largest} is a merge of the other token files beside it. Name it alone, or move it away.")
