"""The launcher of exact.cu, and of exact4.cu for M = 4."""

import functools

from ..runtime import driver
from ..runtime.driver import Array
from ..runtime.launches import PLANS_KEPT, Launch, Layout, layout
from .grids import by_thread_groups, by_threads, launch_checked


def exact_mask(w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None:
    """Write the best masks of ``w``; return the flat index of its first non-finite entry."""
    return launch_checked(_plan(layout(w), n, m, False), w, mask, check_finite)


def signed_mask(scores: Array, n: int, m: int, mask: Array) -> None:
    """Write the best masks of float32 scores in [-1, 1]."""
    launch_checked(_plan(layout(scores), n, m, True), scores, mask, check_finite=False)


@functools.lru_cache(PLANS_KEPT)
def _plan(w: Layout, n: int, m: int, signed: bool) -> Launch:
    if m == 4 and not signed:
        in_vectors = w.has_vectors(2, 4) and w.shape[1] % 4 == 0
        return by_threads(driver.kernel("exact4.cu", "exact4", w.dtype, n, in_vectors), w, 4, 4)
    return by_thread_groups(driver.kernel("exact.cu", "exact", w.dtype, n, m, signed), w, m)
