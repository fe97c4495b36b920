"""Guards the folder that a command fills with token files. Nothing that another command wrote there is replaced."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oellm.data.store.manifest import WORK_FOLDER
from oellm.errors import RunError, UserError
from oellm.files import read_record, write_record
from oellm.locks import locked


def refusal(output: Path, holds: str) -> UserError:
    return UserError(f"{output} holds {holds}. Nothing was overwritten: give another --output, or remove it.")


def require_same(output: Path, stored: dict[str, Any], request: dict[str, Any], holds: str) -> None:
    changed = [name for name in request if stored.get(name) != request[name]]
    if changed:
        raise refusal(output, f"{holds} that differs in: {', '.join(changed)}")


def claim(output: Path, request: dict[str, Any]) -> None:
    """Take a new or empty folder, or one that the same `request` left unfinished."""
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file. --output names a folder.")
    names = {path.name for path in output.iterdir()} if output.exists() else set()
    if names and WORK_FOLDER not in names:
        raise refusal(output, f"other files, such as {min(names)}")
    work = output / WORK_FOLDER
    work.mkdir(parents=True, exist_ok=True)
    with locked(work / "lock"):
        if (work / "request.json").exists():
            require_same(output, read_record(work / "request.json"), request, "an unfinished job")
        else:
            write_record(work / "request.json", request)


@contextlib.contextmanager
def explaining_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"Cannot write to {folder}: {os.strerror(error.errno)}. Make room, and run the same command again."
        ) from None
