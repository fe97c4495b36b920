"""From the names that a user gives to a list of files, and from the files to equal shares of work."""

from __future__ import annotations

import codecs
import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oellm import console
from oellm.data.manifest import MANIFEST, WORK_FOLDER
from oellm.data.text import hub
from oellm.data.text.options import FORMATS
from oellm.data.text.streams import compression_of, open_text, wide_encoding_of
from oellm.errors import UserError
from oellm.hub_cache import is_hub_name

_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".json": "jsonl",
    ".ndjson": "jsonl",
    ".txt": "text",
    ".text": "text",
    ".raw": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_LONGEST_MAGIC = 10
_BY_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}


@dataclass(frozen=True)
class Input:
    path: Path
    size: int
    modified_ns: int
    format: str
    splittable: bool  # Whether reading can begin in the middle.


@dataclass(frozen=True)
class Span:
    """The records of a file that begin within bytes [start, end)."""

    input: Input
    start: int
    end: int


def natural_order(path: Path) -> list[tuple[int, int, str]]:
    """`part2` before `part10`, in every locale."""
    parts = re.split(r"([0-9]+)", str(path))
    return [(0, int(part), part) if number % 2 else (1, 0, part) for number, part in enumerate(parts)]


def find_inputs(
    names: Sequence[str], format: str | None, text_unit: str, subset: str | None, split: str | None
) -> list[Input]:
    paths: dict[Path, Path] = {}
    repeated = []
    for name in names:
        for path in _expand(name, format, subset, split):
            if (real := path.resolve()) in paths:
                repeated.append(path)
            paths.setdefault(real, path.absolute())
    if repeated:
        console.warn(f"{len(repeated):,} file(s) are named more than once, such as {repeated[0]}. Each is read once.")
    return [_describe(path, format, text_unit) for path in paths.values()]


def share_out(inputs: Sequence[Input], chunk_bytes: int) -> list[list[Span]]:
    """The spans of each chunk. They follow from the files alone, never from workers or shards."""
    chunks: list[list[Span]] = []
    filled = chunk_bytes
    for file in inputs:
        count = max(1, -(-file.size // chunk_bytes)) if file.splittable else 1
        for number in range(count):
            span = Span(file, file.size * number // count, file.size * (number + 1) // count)
            if not chunks or filled + span.end - span.start > chunk_bytes:
                chunks.append([])
                filled = 0
            chunks[-1].append(span)
            filled += span.end - span.start
    return chunks


def _expand(name: str, format: str | None, subset: str | None, split: str | None) -> list[Path]:
    path = Path(name).expanduser()
    if path.is_dir() and hub.is_dataset_folder(path):
        return hub.folder_files(path, subset, split)
    if not path.exists() and is_hub_name(name) and _format_by_name(path) is None:
        return hub.download(name, subset, split)
    if subset or split:
        raise UserError(f"--subset and --split choose from a Hugging Face dataset, and {name} is not one.")
    # An existing name is taken as it is, so brackets in it are no pattern.
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise UserError(f"{name} does not exist, and matches no file.")
    files = []
    for match in sorted(matches, key=natural_order):
        files += _folder_files(match, format) if match.is_dir() else [match]
    return files


def _is_output(folder: Path) -> bool:
    """Token files may be written inside the corpus. Their manifest must not become an input of the next run."""
    return (folder / WORK_FOLDER).exists() or ((folder / MANIFEST).exists() and any(folder.glob("chunk_*.idx")))


def _folder_files(folder: Path, format: str | None) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    files = []
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".") and not _is_output(Path(parent, name))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    files.sort(key=natural_order)
    known = [path for path in files if _format_by_name(path)]
    if format:
        known = [path for path in known if _format_by_name(path) == format] or files
    if not known:
        raise UserError(f"{folder} has no file ending in {', '.join(_BY_SUFFIX)}. For others, give --format.")
    if left_out := sorted(set(files) - set(known)):
        console.warn(f"{folder}: left out {len(left_out):,} file(s) of other kinds, such as {left_out[0]}.")
    return known


def _format_by_name(path: Path) -> str | None:
    name = Path(path.name.lower())
    return _BY_SUFFIX.get(Path(name.stem).suffix if name.suffix in _PACKED_SUFFIXES else name.suffix)


def _describe(path: Path, format: str | None, text_unit: str) -> Input:
    if not path.exists():
        raise UserError(f"{path} is missing, or a link to nothing. Restore it, or remove the link.")
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the text to a file first.")
    status = path.stat()
    with path.open("rb") as file:
        head = file.read(16)
    packed = compression_of(head) is not None
    if not packed and path.suffix.lower() in _PACKED_SUFFIXES and status.st_size < _LONGEST_MAGIC:
        raise UserError(f"{path} is a truncated archive of {status.st_size} bytes. Copy it again.")
    format = format or _format_by_name(path) or _sniff(path, head)
    if format in ("parquet", "arrow"):
        splittable = head.startswith((b"PAR1", b"ARROW1"))
    else:
        splittable = not packed and not wide_encoding_of(head) and (format == "jsonl" or text_unit == "line")
    return Input(path, status.st_size, status.st_mtime_ns, format, splittable)


def _sniff(path: Path, head: bytes) -> str:
    for magic, format in _BY_MAGIC.items():
        if head.startswith(magic):
            return format
    with open_text(path) as (text, _):
        if text.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            return "jsonl"
    raise UserError(f"Cannot tell what kind of file {path} is. Give --format {'|'.join(FORMATS)}.")
