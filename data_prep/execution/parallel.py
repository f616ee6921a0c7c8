"""Ordered maps over threads and processes, with bounded read-ahead."""

import collections
import contextlib
import ctypes
import functools
import itertools
import math
import os
import platform
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MIN_ITEMS_PER_PROCESS = 2500  # With fewer items, starting a process costs more than it saves.
_PROCESS_CHUNK_SIZE = 256
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From malloc.h.


def get_cpu_count() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def disable_malloc_trim() -> None:
    """Makes glibc keep freed memory (see mallopt(3)).

    XLA and PyTorch free their scratch buffers after every call. By default glibc returns them to the kernel,
    and the page faults of the next call take as long as its arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0, _M_ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def split_chunks(
    items: Iterable[T], max_count: int, get_size: Callable[[T], int] = lambda _: 0, max_size: float = math.inf
) -> Iterator[list[T]]:
    """Yields consecutive lists of at most `max_count` items. A list ends when its size reaches `max_size`."""
    chunk: list[T] = []
    chunk_size = 0
    for item in items:
        chunk.append(item)
        chunk_size += get_size(item)
        if len(chunk) == max_count or chunk_size >= max_size:
            yield chunk
            chunk = []
            chunk_size = 0
    if chunk:
        yield chunk


def drain_list(items: list[T]) -> Iterator[T]:
    """Yields and removes each item in order, so that a large item is freed after its use."""
    items.reverse()
    while items:
        yield items.pop()


def thread_map(
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int = 0,
    chunk: int = 1,
    *,
    get_size: Callable[[T], int] = lambda _: 0,
    max_size: float = math.inf,
) -> Iterator[R]:
    """Yields `function(item)` in order, computed on `threads` threads (0: one per core).

    Each task takes `chunk` items. At most `threads + 1` tasks are pending, and the sum of `get_size` over
    their items is at most `max_size`, unless one task alone exceeds it.
    """
    threads = threads or get_cpu_count()
    pending: collections.deque[tuple[Future[list[R]], int]] = collections.deque()
    pending_size = 0
    is_abandoned = False
    pool = ThreadPoolExecutor(threads)
    try:
        for task_items in split_chunks(items, chunk):
            task_size = sum(map(get_size, task_items))
            while pending and pending_size + task_size > max_size:
                pending_size -= pending[0][1]
                yield from pending.popleft()[0].result()
            pending.append((pool.submit(_map_to_list, function, task_items), task_size))
            pending_size += task_size
            if len(pending) > threads:
                pending_size -= pending[0][1]
                yield from pending.popleft()[0].result()
        while pending:
            yield from pending.popleft()[0].result()
    except GeneratorExit:
        is_abandoned = True  # The garbage collector may close this generator on one of the pool's threads.
        raise
    finally:
        pool.shutdown(wait=not is_abandoned, cancel_futures=True)


def map_in_shared_pool(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Returns `function(item)` for all items, computed on a process-wide pool with one thread per core.

    Concurrent callers are served first in, first out. `function` must not call this function.
    """
    if len(items) <= 1:
        return _map_to_list(function, items)
    chunks = split_chunks(items, math.ceil(len(items) / (2 * get_cpu_count())))
    results = _get_shared_pool().map(functools.partial(_map_to_list, function), chunks)
    return list(itertools.chain.from_iterable(results))


@functools.cache
def _get_shared_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_cpu_count())


def process_map(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`thread_map` for short tasks that hold the GIL. It uses processes if there are enough items."""
    worker_count = min(get_cpu_count(), len(items) // _MIN_ITEMS_PER_PROCESS)
    if worker_count < 2:
        return thread_map(function, items, chunk=16)
    import joblib  # Unlike those of multiprocessing, its workers do not import the user's main script.

    pool = joblib.Parallel(worker_count, return_as="generator", batch_size=1)
    tasks = (joblib.delayed(_map_to_list)(function, c) for c in split_chunks(items, _PROCESS_CHUNK_SIZE))
    return itertools.chain.from_iterable(pool(tasks))


def _map_to_list(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return list(map(function, items))


class WeightedSemaphore:
    """Limits the total size of concurrent tasks. A task that exceeds `capacity` runs alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reserved = 0
        self._condition = threading.Condition()

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: not self._reserved or self._reserved + size <= self._capacity)
            self._reserved += size
        try:
            yield
        finally:
            with self._condition:
                self._reserved -= size
                self._condition.notify_all()
