"""The launcher of nm.cu."""

import functools

from ..runtime import driver
from ..runtime.driver import Array
from ..runtime.launches import PLANS_KEPT, Launch, Layout, layout
from .grids import by_threads, launch_checked


def nm_mask(w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None:
    """Keep the n largest of every m along axis 1; return the flat index of the first non-finite entry."""
    return launch_checked(_plan(layout(w), n, m), w, mask, check_finite)


@functools.lru_cache(PLANS_KEPT)
def _plan(w: Layout, n: int, m: int) -> Launch:
    in_vectors = w.shape[2] == 1 and w.has_vectors(1, m)
    return by_threads(driver.kernel("nm.cu", "nm", w.dtype, n, m, in_vectors), w, m, 1)
