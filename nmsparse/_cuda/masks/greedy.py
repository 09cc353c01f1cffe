"""The launcher of greedy.cu."""

import functools

from ..runtime import driver
from ..runtime.driver import Array
from ..runtime.launches import PLANS_KEPT, Launch, Layout, layout
from .grids import by_thread_groups, launch_checked


def greedy_mask(w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None:
    """Write the greedy masks of ``w``; return the flat index of its first non-finite entry."""
    return launch_checked(_plan(layout(w), n, m), w, mask, check_finite)


@functools.lru_cache(PLANS_KEPT)
def _plan(w: Layout, n: int, m: int) -> Launch:
    return by_thread_groups(driver.kernel("greedy.cu", "greedy", w.dtype, n, m), w, m)
