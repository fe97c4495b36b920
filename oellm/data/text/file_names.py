"""What a file's name tells: its format, or that it holds no documents."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import TypeVar

from oellm import console

AnyPath = TypeVar("AnyPath", bound=PurePath)

PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_BACKUP = re.compile(r"(~|\.bak|\.orig|\.old)$")
_SUFFIXES = {
    "jsonl": ".jsonl .json .ndjson",
    "csv": ".csv .tsv .tab .psv",
    "text": ".txt .text .raw .md .markdown .rst .tex .tokens .train .valid .test",
    "parquet": ".parquet .pq",
    "arrow": ".arrow .feather",
    "zip": ".zip",
    "tar": ".tar .tgz .tbz2 .txz .tzst",
}
_FORMAT_OF = {suffix: format for format, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_CODE = re.compile(r"\.(py|sh|bash|sbatch|slurm|bat|ps1|ipynb|r|pl|js|css|toml|ya?ml|cfg|ini|def)$|^(make|docker)file$")
_NOT_TEXT = re.compile(
    r"\.(png|jpe?g|gif|svg|webp|bmp|tiff?|ico|mp[34]|wav|flac|ogg|pyc|so|sif|safetensors|model|idx|cff|bib"
    r"|log|out|err|lock|crc|md5|sha(1|256|512)(sums?)?|sig|asc|torrent)$|^(thumbs\.db|_success|_(common_)?metadata)$"
    r"|^_(started|committed)_[0-9]+$"
)
_ABOUT = re.compile(
    r"((?i:read_?me|licen[cs]e|copying|checksums?|(md5|sha[0-9]+)(sums?)?|requirements|datasheet|dataset_card)"
    r"|((?i:readme)|LICEN[CS]E|COPYING)[-_][\w-]*|(?i:readme|licen[cs]e)\.[a-zA-Z]{2,3}(?=\.)|LICEN[CS]E\.[A-Z0-9]+"
    r"|NOTICE|AUTHORS|CHANGELOG|CHANGES|CITATION|CONTRIBUTING|COPYRIGHT|MANIFEST|VERSION|INSTALL|TODO)"
    r"(?i:\.(txt|md|rst|html|pdf))?"
)
# The records that `datasets`, tokenizers and download tools keep beside the data.
_RECORDS = re.compile(
    r"(dataset_(infos?|dict)|state|manifest|meta(data)?|info|stats|croissant|datapackage|dataset-metadata|(generation_)?config"
    r"|tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json|checksums?\.(json|csv|tsv)"
    r"|cache-[0-9a-f]{16}.*\.arrow"
)
_IGNORED_FOLDERS = {"__MACOSX", "__pycache__"}
_SHOWN_NAMES = 5


def _unpacked_name(path: PurePath) -> PurePath:
    name = PurePath(path.name.lower())
    return PurePath(name.stem) if name.suffix in PACKED_SUFFIXES else name


def format_by_name(path: PurePath) -> str | None:
    return _FORMAT_OF.get(_unpacked_name(path).suffix)


def has_no_suffix(path: PurePath) -> bool:
    """Tell whether the name lacks a suffix with letters, as `part-00001` and `wiki.0007.gz` do."""
    return not re.search("[a-z]", _unpacked_name(path).suffix)


def bare_name(path: PurePath) -> str:
    """Return what `web.jsonl.gz`, `web.parquet` and `web (1).jsonl` share: `web`."""
    name = PurePath(path.name.lower())
    while name.suffix in _FORMAT_OF or name.suffix in PACKED_SUFFIXES or _BACKUP.fullmatch(name.suffix):
        name = PurePath(name.stem)
    return re.sub(r"( ?\([0-9]+\)|( -)? copy( [0-9]+)?)$", "", name.name)


def _is_no_data(path: PurePath, all_paths: Collection[PurePath]) -> bool:
    name = path.name.lower()
    if _ABOUT.fullmatch(path.name) or _RECORDS.fullmatch(name) or _NOT_TEXT.search(name):
        return True
    if _BACKUP.search(name):
        return path.parent / _BACKUP.sub("", path.name) in all_paths
    if name == "merges.txt":
        return path.with_name("vocab.json") in all_paths
    if path.suffix == ".bin":
        return path.with_suffix(".idx") in all_paths
    return not _IGNORED_FOLDERS.isdisjoint(path.parts)


def data_files(owner: object, paths: Sequence[AnyPath], format: str | None = None) -> list[AnyPath]:
    """Return the files that may hold documents. Source code does under `--format text`, if most files are code."""
    all_paths = set(paths)
    files = [path for path in paths if not _is_no_data(path, all_paths)]
    without_code = [path for path in files if not _CODE.search(path.name.lower())]
    if format != "text" or 2 * len(without_code) >= len(files):
        files = without_code
    left_out = sorted(all_paths.difference(files))
    if files and left_out:
        names = ", ".join(path.name for path in left_out[:_SHOWN_NAMES])
        console.note(f"{owner}: passing over {len(left_out):,} file(s) that hold no documents, such as {names}.")
    return files
