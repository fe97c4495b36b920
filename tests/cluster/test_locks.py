"""Locks and drafts, where `flock` works, is missing, or holds on one node only."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest

from oellm import files, locks
from oellm.errors import UserError

FLOCKS = {
    "working": "",
    "missing": "def no(*_): raise OSError(38, 'Function not implemented')\nfcntl.flock = no",
    "of another node": "fcntl.flock = lambda *_: None",
}
ELSEWHERE = "processes._this_machine = lambda: '0123456789'; locks.BEAT_SECONDS = 0.05"


@pytest.fixture
def start():
    """Runs a program up to its first line of output."""
    started = []

    def start(*lines, path):
        opening = "import fcntl, os, pathlib, sys; from oellm import files, locks, processes"
        opening += "; path = pathlib.Path(sys.argv[1])"
        command = [sys.executable, "-c", "\n".join([opening, *lines]), path]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


HOLD = "with locks.locked(path, 'busy'): print(flush=True); input()"


def kill(process):
    """It stays a zombie, as under a parent that is slow to notice."""
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)


@pytest.mark.parametrize("flock", FLOCKS)
def test_a_lock_holds_until_its_process_is_killed(flock, start, tmp_path, monkeypatch):
    lock = tmp_path / ".lock"
    holder = start(FLOCKS[flock], HOLD, path=lock)
    assert locks.is_locked(lock)
    with pytest.raises(UserError, match="taken"), locks.locked(lock, "taken"):
        pass
    kill(holder)
    monkeypatch.delattr(time, "sleep")  # A dead owner on this machine costs no wait.
    assert not locks.is_locked(lock)
    with locks.locked(lock, "taken"):
        assert locks.read_owner(locks.owner_file(lock)).process.pid == os.getpid()
    assert os.listdir(tmp_path) == [".lock"]


def test_an_owner_on_another_node_lives_as_long_as_its_heartbeat(start, tmp_path, monkeypatch):
    lock = tmp_path / ".lock"
    holder = start(FLOCKS["of another node"], ELSEWHERE, HOLD, path=lock)
    with pytest.raises(UserError, match="taken"), locks.locked(lock, "taken"):
        pass
    kill(holder)
    assert locks.is_locked(lock)
    monkeypatch.setattr(locks, "DEAD_AFTER_SECONDS", 0.5)
    with locks.locked(lock, "taken"):  # A requeued job waits this out, and is not refused.
        assert locks.read_owner(locks.owner_file(lock)).process.pid == os.getpid()


def test_an_owner_that_was_taken_for_dead_ends(start, tmp_path):
    lock = tmp_path / ".lock"
    holder = start(FLOCKS["missing"], ELSEWHERE, HOLD, path=lock)
    locks.owner_file(lock).unlink()
    with locks.locked(lock, "taken"):
        assert holder.wait(60) == 1


def test_many_that_find_a_dead_owner_take_turns(start, tmp_path, monkeypatch):
    lock, inside, seen = tmp_path / "lock", [], []
    kill(start(HOLD, path=lock))
    monkeypatch.setattr(locks.fcntl, "flock", lambda *_: None)

    def work():
        with locks.locked(lock):
            inside.append(1)
            time.sleep(0.01)
            seen.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [1] * 8


def test_a_copy_of_a_locked_folder_is_free(start, tmp_path):
    (tmp_path / "run").mkdir()
    start(HOLD, path=tmp_path / "run/.lock")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert locks.is_locked(tmp_path / "run/.lock")
    assert not locks.is_locked(tmp_path / "copy/.lock")


def test_a_job_of_an_older_image_holds_flock_alone(start, tmp_path):
    lock = tmp_path / ".lock"
    start("file = open(path, 'w'); fcntl.flock(file, fcntl.LOCK_EX); print(flush=True); input()", path=lock)
    assert locks.is_locked(lock)
    with pytest.raises(UserError, match="taken"), locks.locked(lock, "taken"):
        pass


def test_a_process_that_got_the_same_id_is_no_owner(start, tmp_path):
    lock = tmp_path / ".lock"
    kill(start(HOLD, path=lock))
    record = json.loads(locks.owner_file(lock).read_text())
    locks.owner_file(lock).write_text(json.dumps({**record, "pid": os.getpid()}))
    assert not locks.is_locked(lock)


def test_a_strict_umask_shuts_nobody_out_of_a_shared_lock(start, tmp_path):
    tmp_path.chmod(0o770)
    start("os.umask(0o077)", HOLD, path=tmp_path / "lock")
    assert {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {
        "lock": 0o660,
        "lock.owner": 0o644,
    }


DRAFTS = "files.aside(path).touch(); (files.aside(path) / 'inner').mkdir(parents=True); print(flush=True); input()"


def test_drafts_go_once_their_writer_is_dead(start, tmp_path):
    target = tmp_path / ("[long]" + "é" * 120)
    writer = start(DRAFTS, path=target)
    files.remove_stale_drafts(target)
    assert len(os.listdir(tmp_path)) == 2
    kill(writer)
    files.write_text(target, "whole")
    assert os.listdir(tmp_path) == [target.name]


def test_drafts_of_unknown_writers_go_once_they_are_old(start, tmp_path):
    target = tmp_path / "model"
    start(ELSEWHERE, DRAFTS, path=target)
    (tmp_path / ".model.0a1b2c3d.partial").mkdir()
    (tmp_path / ".download.0a1b2c3d.partial").touch()
    files.remove_stale_drafts(target)
    assert len(os.listdir(tmp_path)) == 4
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, time.time() - files.STALE_DRAFT_SECONDS - 1))
    files.remove_stale_drafts(target)
    assert os.listdir(tmp_path) == [".download.0a1b2c3d.partial"]
