"""Write and check the folder of `oellm gather`. It holds plain files only, since copying tools differ on links."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from oellm import console
from oellm.errors import UserError
from oellm.files import drafted, sha256_file, write_record, write_text
from oellm.hub import gathered

CHECKSUMS = "SHA256SUMS"  # For `sha256sum -c`, before oellm is installed.
UNFINISHED = "UNFINISHED"


class Gathering:
    """A folder that is being gathered. The manifest is written after each file, so a killed command can resume."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.copied_bytes = 0
        if (folder / gathered.MANIFEST).exists():
            self.manifest = gathered.read_manifest(folder)
        elif folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} holds other files. Give --output a new folder, or one that was gathered before.")
        else:
            self.manifest = {"files": {}, "tokenizers": {}}
        self.files: dict[str, dict[str, Any]] = self.manifest["files"]
        folder.mkdir(parents=True, exist_ok=True)
        self.remove([name for name in self.files if not self._is_unchanged(name)])

    @contextlib.contextmanager
    def marked_until_finished(self) -> Iterator[None]:
        """The mark outlasts a failure or a kill, and travels with a copy."""
        (self.folder / UNFINISHED).touch()
        yield
        (self.folder / UNFINISHED).unlink()

    def _is_unchanged(self, name: str) -> bool:
        file = self.folder / name
        entry = self.files[name]
        if gathered.size_problem(file, entry):
            return False
        return file.stat().st_mtime_ns == entry.get("modified") or sha256_file(file) == entry["sha256"]

    def add(self, name: str, source: Path) -> None:
        """Copies the content of `source`, unless the folder has it already."""
        target = self.folder / name
        status = source.stat()
        entry = self.files.get(name)
        if entry and entry["bytes"] == status.st_size:
            is_known = source.samefile(target) or entry.get("source_modified") == status.st_mtime_ns
            if is_known or sha256_file(source) == entry["sha256"]:
                return
        target.parent.mkdir(parents=True, exist_ok=True)
        with drafted(target) as draft, draft.open("wb") as copy, console.progress(name, status.st_size) as progress:

            def write(block: bytes) -> None:
                progress.update(copy.write(block))

            digest = sha256_file(source, on_block=write)
        times = {"modified": target.stat().st_mtime_ns, "source_modified": status.st_mtime_ns}
        self.files[name] = {"bytes": status.st_size, "sha256": digest, **times}
        self.copied_bytes += status.st_size
        self.save()

    def replace_folder(self, name: str, sources: dict[str, Path]) -> None:
        """Afterwards the subfolder holds these files, and no others."""
        for file, source in sources.items():
            self.add(f"{name}/{file}", source)
        self.remove([file for file in self.under(name) if file.removeprefix(f"{name}/") not in sources])

    def under(self, name: str) -> list[str]:
        return [file for file in self.files if file.startswith(f"{name}/")]

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            del self.files[name]
            (self.folder / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # It ends at the first folder that is not empty.
                os.removedirs((self.folder / name).parent)
        self.save()

    def save(self) -> None:
        """A manifest that is up to date is left alone, so that rsync has nothing to send."""
        manifest = self.folder / gathered.MANIFEST
        checksums = self.folder / CHECKSUMS
        if manifest.exists() and checksums.exists() and gathered.read_manifest(self.folder) == self.manifest:
            return
        write_record(manifest, self.manifest)
        digests = {name: entry["sha256"] for name, entry in self.files.items()}
        digests[gathered.MANIFEST] = sha256_file(manifest)
        write_text(checksums, "".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items())))


def check_copy(folder: Path) -> dict[str, dict[str, Any]]:
    """Reads every byte, and refuses a copy that differs from what was gathered. Returns the files."""
    files = gathered.read_manifest(folder)["files"]
    problems = []
    with console.progress("Checking", sum(entry["bytes"] for entry in files.values())) as progress:
        for name, entry in files.items():
            if problem := gathered.size_problem(folder / name, entry):
                problems.append(f"{name} {problem}.")
            elif sha256_file(folder / name, on_block=lambda block: progress.update(len(block))) != entry["sha256"]:
                problems.append(f"{name} has another checksum than was gathered.")
    if problems:
        raise UserError("\n  ".join([f"{folder} is not whole. Copy it again, with `rsync -a --checksum`:", *problems]))
    if (folder / UNFINISHED).exists():
        raise UserError(f"`oellm gather` did not finish {folder}. Run it again, and copy with `rsync -a --delete`.")
    return files
