"""Capturing work as a CUDA graph. This is all the code of graphs that only a GPU can run."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch

Work = Callable[[], None]  # It reads and writes tensors that never move.


def capture(work: Work, device: torch.device) -> Work:
    """Return a function that launches the kernels of `work` again, without its Python. Raises if it cannot.

    `work` is called twice, and the tensors that it writes to have no meaningful values afterwards.
    """
    # An earlier pass's autograd nodes would tie the backward pass to the default stream, which cannot be captured.
    gc.collect()
    stream = torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()  # Each stream has its own cached memory.
    try:
        with torch.cuda.stream(stream):  # It also restores the stream after a failure, which `graph` does not.
            with _refusing_to_wait():
                work()  # Libraries make their workspaces for a stream at its first use, which a capture forbids.
            return _record(work, stream)
    finally:
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raise where the host would wait for the GPU. In a capture that fails too, but less clearly and less cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _record(work: Work, stream: torch.cuda.Stream) -> Work:
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    try:
        # NCCL's watchdog and a save in flight call CUDA from other threads, which must not spoil the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
    except Exception:
        _leave_failed_capture(stream, pool)
        raise
    return graph.replay


def _leave_failed_capture(stream: torch.cuda.Stream, pool: tuple[int, int]) -> None:
    """If CUDA rejects a capture, torch's allocator and random generator may still believe that it is going on."""
    with contextlib.suppress(RuntimeError):  # The allocator knew.
        torch._C._cuda_endAllocateToPool(stream.device_index, pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device=stream.device)  # The end of a sound capture resets the generator.
