"""Runs one stage of a pipeline in a thread of its own."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")


def ahead(items: Iterator[Item], has_spare_core: Callable[[], bool] = lambda: True) -> Generator[Item, None, None]:
    """Make the next item while the caller uses this one. Closing it waits for the thread. No item may be None.

    While there is no spare core, the caller's thread makes the items: taking turns on one core only costs time.
    """
    with ThreadPoolExecutor(1, thread_name_prefix="ahead") as thread:
        make_next = partial(next, items, None)
        upcoming: Callable[[], Item | None] = make_next
        while (item := upcoming()) is not None:
            upcoming = make_next
            if has_spare_core():
                upcoming = thread.submit(make_next).result
            yield item
