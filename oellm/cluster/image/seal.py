"""The last step of a build, run inside the image: record what it holds."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oellm.cluster.image.definition import LABEL_PREFIX
from oellm.files import read_json, sha256_file, write_record
from oellm.processes import usable_cores
from oellm.versions import IMAGE_RECORD


def _entries(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name == "__pycache__":  # It follows from the sources, and Python does not write it reproducibly.
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _entries(path)
        else:
            yield path


def _describe(path: Path) -> bytes:
    if path.is_symlink():
        content = f"link {os.readlink(path)}"
    else:
        content = f"{'program' if path.stat().st_mode & 0o100 else 'file'} {sha256_file(path)}"
    return os.fsencode(f"{path}\0{content}\0")


def content_digest(folders: Sequence[Path]) -> str:
    """Hash the names and contents of all files. Owners and times, which differ between builds, stay out."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        for description in pool.map(_describe, [path for folder in folders for path in _entries(folder)]):
            digest.update(description)
    return digest.hexdigest()


def main(staged_labels: Path, label_file: Path, writes_all: bool) -> None:
    """Most definitions state all labels but the commit and the digest, and Apptainer objects to one given twice."""
    home = IMAGE_RECORD.parent
    record = read_json(staged_labels)
    record["debian"] = (home / "debian-source").read_text().strip()
    # Debian keeps every program and library under /usr.
    record["digest"] = content_digest([Path("/usr"), home])
    write_record(IMAGE_RECORD, record)
    names = ["commit", "digest"]
    if writes_all:
        names = [name for name in record if name not in ("debian", "added")]
    with label_file.open("a") as file:
        file.writelines(f"{LABEL_PREFIX}{name} {record[name]}\n" for name in names)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), writes_all=sys.argv[3] == "all")
