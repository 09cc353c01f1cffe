"""The launcher of tsenor.cu."""

import functools

import numpy as np

from ..runtime import driver
from ..runtime.driver import Array
from ..runtime.launches import PLANS_KEPT, Launch, Layout, layout
from .grids import by_thread_groups, launch_checked


def tsenor_mask(
    w: Array, n: int, m: int, out: Array, check_finite: bool, tau: float, iterations: int
) -> int | None:
    """Write the masks of ``w``, or its plans if ``out`` is float32; return its first non-finite index."""
    return launch_checked(_plan(layout(w), n, m, out.dtype, tau, iterations), w, out, check_finite)


@functools.lru_cache(PLANS_KEPT)
def _plan(w: Layout, n: int, m: int, out_dtype: np.dtype, tau: float, iterations: int) -> Launch:
    kernel = driver.kernel("tsenor.cu", "tsenor", w.dtype, n, m, out_dtype)
    return by_thread_groups(kernel, w, m, np.float32(tau), np.int32(iterations))
