"""A fork-safe thread pool. Numba's own parallel loops crash in forked children or under Python threads."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import numba
import numpy as np

Result = TypeVar("Result")

# Waking a thread takes tens of microseconds, so each must get more work than that.
MIN_CYCLES_PER_THREAD = 400_000
# Between parts a thread takes the GIL, which is also when Ctrl-C is noticed.
MAX_CYCLES_PER_PART = 100_000_000
PARTS_PER_THREAD = 4

# A thread keeps its scratch memory between calls up to this size: fresh pages cost more than a small call.
MAX_KEPT_SCRATCH = 4 << 20

_pool: ThreadPoolExecutor
_per_thread = threading.local()


def thread_count() -> int:
    """The number of threads to use: ``NUMBA_NUM_THREADS``, by default the cores that this process may use."""
    return int(numba.config.NUMBA_NUM_THREADS)


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(max(thread_count() - 1, 1), thread_name_prefix="nmsparse")


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def scratch(size: int) -> np.ndarray:
    """At least ``size`` bytes for this thread's next kernel, starting on a cache line."""
    memory = getattr(_per_thread, "memory", None)
    if memory is None or memory.size < size:
        memory = aligned_zeros((size,), np.dtype(np.uint8))
        if size <= MAX_KEPT_SCRATCH:
            _per_thread.memory = memory
    return memory


def run_in_parts(work: Callable[[int, int], Result], items: int, cycles: float) -> list[Result]:
    """Call ``work(start, stop)`` on ranges that cover ``range(items)``; ``cycles`` estimates the whole cost.

    The results come in no fixed order.
    """
    threads = max(1, min(thread_count(), items, int(cycles // MIN_CYCLES_PER_THREAD)))
    parts = int(cycles // MAX_CYCLES_PER_PART) + 1
    if threads > 1:
        per_thread = min(PARTS_PER_THREAD, int(cycles // (4 * MIN_CYCLES_PER_THREAD * threads)) + 1)
        parts = max(parts, threads * per_thread)
    parts = min(parts, items)
    pending = iter(range(parts))
    results: list[Result] = []

    def drain() -> None:
        for part in pending:
            results.append(work(items * part // parts, items * (part + 1) // parts))

    others: list[Future[None]] = []
    try:
        for _ in range(threads - 1):
            try:
                others.append(_pool.submit(drain))
            except RuntimeError:  # The interpreter is exiting, or is out of threads: work alone.
                break
        drain()
    finally:
        # The kernels hold raw addresses, so none may still be running when the caller frees its arrays.
        for _ in pending:
            pass
        running = [other for other in others if not other.cancel()]
        if running:
            _wait_through_interrupts(running)
    for other in running:
        other.result()
    return results


def _wait_through_interrupts(futures: list[Future[None]]) -> None:
    try:
        wait(futures)
    except BaseException:
        _wait_through_interrupts(futures)
        raise
