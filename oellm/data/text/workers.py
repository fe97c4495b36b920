"""Spreads chunks over the cores of a node.

Each process makes whole chunks, so no token crosses a pipe. Where there are fewer chunks left than
cores, the tokenizer's own threads take the spare ones.
"""

from __future__ import annotations

import itertools
import math
import multiprocessing
import os
import signal
import sys
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from oellm import console
from oellm.data.text import codec
from oellm.data.text.chunk import ChunkMaker, Settings, read_receipt
from oellm.data.text.inputs import Span
from oellm.errors import RunError
from oellm.locks import locked
from oellm.processes import end_with_parent

STREAM_CORES = 3  # About as many as one stream of text keeps busy.
LARGE_STREAM_BYTES = 1 << 30


class _CancelledError(Exception):
    """Another chunk has failed."""


class _Worker:
    """The state of one worker process. `chunks_left` and `bytes_done` are counters that all processes share."""

    def __init__(self, settings: Settings, cores: int, chunks_left: Any, bytes_done: Any) -> None:
        self._settings = settings
        self._cores = cores
        self._chunks_left = chunks_left
        self._bytes_done = bytes_done
        self._maker: ChunkMaker | None = None

    def make(self, name: str, spans: list[Span]) -> None:
        self._on_progress(0)
        if self._maker is None:  # Made here, where an error of the tokenizer reaches the parent.
            self._maker = ChunkMaker(self._settings, self._on_progress)
        with locked(self._settings.work / f"{name}.lock"):  # The same command may be running twice.
            if read_receipt(self._settings, name, spans) is None:
                self._maker.make(name, spans)
        with self._chunks_left.get_lock():
            self._chunks_left.value -= 1

    def _on_progress(self, byte_count: int) -> None:
        chunks_left = self._chunks_left.value
        if chunks_left <= 0:
            raise _CancelledError
        codec.set_threads(math.ceil(self._cores / chunks_left))
        with self._bytes_done.get_lock():
            self._bytes_done.value += byte_count


_worker: _Worker


def _start_worker(parent_pid: int, *arguments: Any) -> None:
    global _worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent cancels the work.
    end_with_parent(parent_pid)
    sys.setswitchinterval(0.0005)  # The parser holds the GIL, which the other stages need often but briefly.
    _worker = _Worker(*arguments)


def _make(name: str, spans: list[Span]) -> None:
    _worker.make(name, spans)


def _mention_slow_stream(chunks: dict[str, list[Span]], total_bytes: int, cores: int) -> None:
    for span in itertools.chain(*chunks.values()):
        file = span.input
        if not file.splittable and file.size > max(LARGE_STREAM_BYTES, total_bytes * STREAM_CORES / cores):
            console.note(
                f"{file.path} can only be read from its start, which keeps few of the {cores} cores busy. "
                "Unpacked, or as many smaller files, it would use them all."
            )
            return


def make_chunks(settings: Settings, chunks: dict[str, list[Span]], cores: int) -> None:
    # Each worker's NumPy would start an idle thread for each core, past the limit on a large node.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    chunks_left = context.Value("q", len(chunks))
    bytes_done = context.Value("q", 0)
    sizes = {name: sum(span.end - span.start for span in spans) for name, spans in chunks.items()}
    _mention_slow_stream(chunks, sum(sizes.values()), cores)
    arguments = (os.getpid(), settings, cores, chunks_left, bytes_done)
    with (
        console.progress("tokenize", sum(sizes.values())) as progress,
        ProcessPoolExecutor(min(cores, len(chunks)), context, _start_worker, arguments) as pool,
    ):
        # The largest first, so that no archive is left to run alone at the end.
        pending = {pool.submit(_make, name, chunks[name]) for name in sorted(chunks, key=lambda name: -sizes[name])}
        reported = 0
        try:
            while pending:
                finished, pending = wait(pending, timeout=0.25, return_when=FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                done = bytes_done.get_obj().value
                progress.update(done - reported)
                reported = done
        except BrokenProcessPool:
            raise RunError(
                "A worker was killed, perhaps for lack of memory. "
                "The same command continues from the finished chunks; try fewer --workers."
            ) from None
        finally:
            chunks_left.get_obj().value = 0  # Without the lock, which a killed worker may hold.
