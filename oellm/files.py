"""Stored files: written aside and renamed into place, versioned, checksummed and locked."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from oellm.errors import UserError

FORMAT_VERSION = 1
READ_BYTES = 4 << 20


def aside(path: Path) -> Path:
    """A hidden, unique name beside `path`: a rename from there is atomic."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A file to write, which becomes `path` if the block ends well."""
    draft = aside(path)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with drafted(path) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


class NewerFormatError(UserError):
    """The file is sound but from a later release, so it must never be treated as damage."""


def require_known_format(path: Path, version: object) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so oellm did not write it.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this oellm reads up to {FORMAT_VERSION}. "
            "Use a newer oellm or image."
        )


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    require_known_format(path, record.pop("format_version", None))
    return record


def sha256_file(
    path: Path, start: int = 0, end: int | None = None, on_block: Callable[[bytes], None] | None = None
) -> str:
    """The checksum of bytes [start, end). `on_block` sees them on the way, which saves a second read."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        left = (os.fstat(file.fileno()).st_size if end is None else end) - start
        file.seek(start)
        while left > 0 and (block := file.read(min(left, READ_BYTES))):
            digest.update(block)
            left -= len(block)
            if on_block:
                on_block(block)
    return digest.hexdigest()


def sha256_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@contextlib.contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Hold a lock that ends with its process. Waits for it, unless `busy` gives a refusal to raise.

    File systems mounted without lock support get no lock. Callers publish by rename, so they
    then lose the exclusion but never see half a file.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError:
            raise UserError(busy) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield
    finally:
        os.close(descriptor)


def user_cache() -> Path:
    """Where oellm keeps what it can rebuild: wheels, base images, indexes of read-only data."""
    if folder := os.environ.get("OELLM_CACHE_DIR"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "oellm"
