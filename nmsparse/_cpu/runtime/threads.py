"""A fork-safe thread pool. Numba's own parallel loops crash in forked children or under Python threads."""

import functools
import math
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np

from .records import address

Result = TypeVar("Result")

# Waking a thread takes tens of microseconds, so each must get more work than that.
MIN_CYCLES_PER_THREAD = 400_000
# Between parts a thread takes the GIL, which is also when Ctrl-C is noticed.
MAX_CYCLES_PER_PART = 100_000_000
PARTS_PER_THREAD = 4

# A thread keeps its scratch memory between calls up to this size: fresh pages cost more than a small call.
MAX_KEPT_SCRATCH = 4 << 20

_jobs: queue.SimpleQueue[Callable[[], None]]
_workers: list[threading.Thread]
_per_thread = threading.local()


def thread_count() -> int:
    """The number of threads to use: ``NUMBA_NUM_THREADS``, by default the cores that this process may use."""
    return int(numba.config.NUMBA_NUM_THREADS)


def _new_pool() -> None:
    global _jobs, _workers
    _jobs, _workers = queue.SimpleQueue(), []


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype, allocate: Any = np.empty) -> np.ndarray:
    """An array that starts on a cache line."""
    memory = allocate(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % 64)


aligned_zeros = functools.partial(aligned_empty, allocate=np.zeros)


def scratch(size: int, threads: int = 1) -> np.ndarray:
    """At least ``size`` bytes, from a cache line on, for this thread's next kernel on so many threads."""
    memory = getattr(_per_thread, "memory", None)
    if memory is None or memory.size < size:
        memory = aligned_zeros((size,), np.dtype(np.uint8))
        if size <= threads * MAX_KEPT_SCRATCH:
            _per_thread.memory = memory
    return memory


def run_in_parts(work: Callable[[int, int], Result], items: int, cycles: float) -> list[Result]:
    """Call ``work(start, stop)`` on ranges that cover ``range(items)``; ``cycles`` estimates the whole cost.

    The results come in no fixed order.
    """
    if cycles < 2 * MIN_CYCLES_PER_THREAD:
        return [work(0, items)] if items else []
    threads = max(1, min(thread_count(), items, int(cycles // MIN_CYCLES_PER_THREAD)))
    parts = int(cycles // MAX_CYCLES_PER_PART) + 1
    if threads > 1:
        per_thread = min(PARTS_PER_THREAD, int(cycles // (4 * MIN_CYCLES_PER_THREAD * threads)) + 1)
        parts = max(parts, threads * per_thread)
    parts = min(parts, items)
    pending = iter(range(parts))
    results: list[Result] = []
    errors: list[BaseException] = []

    def drain() -> None:
        for part in pending:
            results.append(work(items * part // parts, items * (part + 1) // parts))

    def assist(lock: Any) -> None:
        if lock.acquire(blocking=False):
            try:
                drain()
            except BaseException as error:
                errors.append(error)
            finally:
                lock.release()

    # A worker holds its lock while it works. By taking it, the caller either waits for it or calls it off.
    locks = [threading.RLock() for _ in range(_start_workers(threads - 1))]
    try:
        for lock in locks:
            _jobs.put(functools.partial(assist, lock))
        drain()
    finally:
        # The kernels hold raw addresses, so none may still be running when the caller frees its arrays.
        for _ in pending:
            pass
        _take_through_interrupts(locks)
    if errors:
        raise errors[0]
    return results


def _start_workers(count: int) -> int:
    """Start workers until there are ``count``, and say how many of those exist."""
    while len(_workers) < count:
        worker = threading.Thread(target=_serve, args=[_jobs], name="nmsparse", daemon=True)
        try:
            worker.start()
        except RuntimeError:  # The interpreter is exiting, or is out of threads.
            return len(_workers)
        _workers.append(worker)
    return count


def _serve(jobs: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()


def _take_through_interrupts(locks: list[Any]) -> None:
    try:
        for lock in locks:
            lock.acquire()
    except BaseException:
        _take_through_interrupts(locks)
        raise
