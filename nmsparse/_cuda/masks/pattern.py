"""The launchers of pattern.cu."""

import functools

import numpy as np

from ..runtime import driver
from ..runtime.driver import Array
from ..runtime.launches import PLANS_KEPT, VECTOR_BYTES, Launch, Layout, layout
from .grids import by_thread_groups, by_threads, describe

_APPLY_THREADS = 256


def apply_mask(w: Array, mask: Array, out: Array) -> None:
    """Copy the kept entries of ``w`` to the contiguous ``out``, and zero bits to the others."""
    _apply_plan(layout(w), layout(mask)).launch(w, mask, out)


def is_transposable(a: Array, n: int, m: int) -> bool:
    """Whether no group of m, along either of the last two axes, has more than n nonzeros."""
    if abs(a.strides[1]) < abs(a.strides[2]):
        a = a.swapaxes(1, 2)
    broken = driver.flag(np.uint32)
    _check_plan(layout(a), n, m).launch(a, broken)
    return not driver.read(broken)


@functools.lru_cache(PLANS_KEPT)
def _apply_plan(w: Layout, mask: Layout) -> Launch:
    size = w.dtype.itemsize
    count = VECTOR_BYTES // size
    if not (w.has_vectors(2, count) and mask.has_vectors(2, count)):
        count = 1
    kernel = driver.kernel("pattern.cu", "apply_mask", np.dtype(f"u{size}"), count)
    return by_threads(kernel, w, 1, count, _APPLY_THREADS)._replace(views=(describe(w), describe(mask)))


@functools.lru_cache(PLANS_KEPT)
def _check_plan(a: Layout, n: int, m: int) -> Launch:
    return by_thread_groups(driver.kernel("pattern.cu", "is_transposable", a.dtype, m), a, m, np.int32(n))
