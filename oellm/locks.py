"""Locks that end with their process, and that hold across the nodes of a cluster.

`flock` is missing on some cluster file systems, and holds on one node only on others. So the holder of a lock also
creates an owner file. On its own machine an owner is alive as long as its process. Elsewhere only its heartbeat shows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
import platform
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from oellm.errors import UserError
from oellm.processes import Process

BEAT_SECONDS = 3.0
DEAD_AFTER_SECONDS = 60.0
_POLL_SECONDS = 0.1
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF)
_MOMENT_SECONDS = 5.0  # Between two system calls that follow each other, on a slow file system.


@contextlib.contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Hold a lock that ends with its process. Waits for it, unless `busy` gives a refusal to raise.

    It is both `flock` on `path` and an owner file beside it, for file systems on which other nodes see no `flock`.
    """
    with contextlib.ExitStack() as stack:
        descriptor = _open_lock(path)
        if descriptor is not None:
            stack.callback(os.close, descriptor)
            if not busy:
                _flock(descriptor, fcntl.LOCK_EX)
            elif not _flock_at_once(descriptor):
                raise UserError(busy)
        try:
            stack.enter_context(owning(owner_file(path), wait=not busy))
        except OwnedError:
            raise UserError(busy) from None
        yield


def owner_file(lock: Path) -> Path:
    return lock.with_name(f"{lock.name}.owner")


def is_locked(path: Path) -> bool:
    """Whether a living process is inside `locked(path)`. Asking needs no right to write."""
    owner = read_owner(owner_file(path))
    if owner and owner.is_alive():
        return True
    try:
        with path.open("rb") as file:  # A job in an older image holds `flock` alone.
            return not _flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False


def _open_lock(path: Path) -> int | None:
    """The lock file's descriptor, or None for a colleague's file that is closed to us."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except PermissionError:
        if not path.exists():
            raise
        return os.open(path, os.O_RDONLY) if os.access(path, os.R_OK) else None
    with contextlib.suppress(OSError):  # The file is empty, and serves all who share the folder, whatever the umask.
        os.fchmod(descriptor, 0o600 | (path.parent.stat().st_mode & 0o066))
    return descriptor


def _flock(descriptor: int, operation: int) -> bool:
    """Call `flock`, and return False if another process holds it. A file system without `flock` never objects."""
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    return True


def _flock_at_once(descriptor: int) -> bool:
    """Take the lock without waiting, but for the instant in which `is_locked` may hold it."""
    for _ in range(5):
        if _flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return True
        time.sleep(0.05)
    return False


@dataclass(frozen=True)
class Owner:
    """What an owner file says. One that is not yet written, or is damaged, has its heartbeat alone."""

    heartbeat: float
    process: Process | None = None
    host: str | None = None
    allocation: str | None = None  # `<job id>.<restarts>`, under Slurm.
    is_copied: bool = False  # The file came here with a copy of its folder.

    def is_alive(self) -> bool:
        silence = time.time() - self.heartbeat
        if self.is_copied:
            return False
        if self.process is None:
            return silence < _MOMENT_SECONDS
        is_alive = self.process.is_alive()
        if is_alive is None:
            return silence < DEAD_AFTER_SECONDS
        return is_alive


def read_owner(path: Path) -> Owner | None:
    try:
        with path.open("rb") as file:  # Opening makes a network file system fetch the time afresh.
            heartbeat = os.fstat(file.fileno()).st_mtime
            content = file.read(1 << 16)
        folder, inode = _identity(path.parent)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        return Owner(path.stat().st_mtime, Process("unknown", 0, 0))
    try:
        record = json.loads(content)
        process = Process(str(record["machine"]), int(record["pid"]), int(record["started"]))
        # Two nodes may mount a folder at different paths, or number it differently. A copy differs in both.
        is_copied = record["folder"] != folder and record["inode"] != inode
        return Owner(heartbeat, process, record["host"], record["allocation"], is_copied)
    except (ValueError, TypeError, KeyError):
        return Owner(heartbeat)


def _identity(folder: Path) -> tuple[str, int]:
    return os.path.realpath(folder), folder.stat().st_ino


class OwnedError(Exception):
    """Another process is alive and owns the file."""


@contextlib.contextmanager
def owning(path: Path, wait: bool) -> Iterator[None]:
    """Be the one owner of `path`. Without `wait`, a living owner raises OwnedError."""
    try:
        _acquire(path, wait)
    except (PermissionError, FileNotFoundError):
        # The folder is a colleague's, or its work is done and it is gone. `flock` alone must serve.
        is_ours = False
    else:
        is_ours = True
    ended = threading.Event()
    if is_ours:
        may_share = wait  # Work that waits for a lock writes aside and renames, so a second writer does no harm.
        threading.Thread(target=_beat, args=(path, ended, may_share), name="owner", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        with contextlib.suppress(OSError):
            if is_ours:
                _release(path)


def _release(path: Path) -> None:
    owner = read_owner(path)
    if owner and owner.process == Process.this():
        path.unlink()


def _acquire(path: Path, wait: bool) -> None:
    first_seen = None
    while not _create(path):
        owner = read_owner(path)
        if owner is None:
            continue
        if not owner.is_alive():
            _remove_dead_owner(path)
            continue
        # An owner on another machine may have been killed a moment ago. Only a new heartbeat proves that it lives.
        first_seen = first_seen or owner
        has_new_heartbeat = owner.heartbeat != first_seen.heartbeat
        if not wait and owner.process and (owner.process.is_alive() or has_new_heartbeat):
            raise OwnedError
        time.sleep(_POLL_SECONDS)


def _create(path: Path) -> bool:
    """Write the owner file, unless it exists."""
    job = os.environ.get("SLURM_JOB_ID")
    folder, inode = _identity(path.parent)
    record = {
        **dataclasses.asdict(Process.this()),
        "host": platform.node(),
        "allocation": f"{job}.{os.environ.get('SLURM_RESTART_COUNT') or 0}" if job else None,
        "folder": folder,
        "inode": inode,
    }
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    except FileExistsError:
        if path.is_symlink():  # No owner made it, and one that leads nowhere could never be read.
            path.unlink()
        return False
    try:
        with open(descriptor, "w") as file:
            with contextlib.suppress(OSError):  # Whoever may enter the folder must see it, whatever the umask.
                os.fchmod(descriptor, 0o644)
            json.dump(record, file)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return True


def _remove_dead_owner(path: Path) -> None:
    """Remove the owner file, one process at a time: a slower one would remove a quicker one's new file."""
    turn = path.with_name(f"{path.name}.takeover")
    try:
        turn.mkdir()
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            if time.time() - turn.stat().st_mtime > _MOMENT_SECONDS:
                turn.rmdir()
        time.sleep(_POLL_SECONDS)
        return
    try:
        owner = read_owner(path)
        if owner and not owner.is_alive():
            path.unlink(missing_ok=True)
    finally:
        with contextlib.suppress(FileNotFoundError):
            turn.rmdir()


def _beat(path: Path, ended: threading.Event, may_share: bool) -> None:
    """Renew the heartbeat. A suspended job is taken for dead, and must end if it wakes to find another owner."""
    while not ended.wait(BEAT_SECONDS):
        with contextlib.suppress(OSError):
            owner = read_owner(path)
            if owner and owner.process == Process.this():
                os.utime(path)
            elif owner and owner.host and not may_share and not ended.is_set():
                os.write(2, os.fsencode(f"error: A process on {owner.host} has taken over {path.parent}.\n"))
                os._exit(1)
