"""What the mask launchers share: the ``Matrices`` argument, the grids, and the non-finite flag."""

from typing import Any

import numpy as np

from ..._core.scores import block_width
from ..runtime import driver
from ..runtime.driver import Array, ceil_div
from ..runtime.launches import Launch, Layout

_FIELDS = ("batch", "rows", "columns", "batch_stride", "row_stride", "column_stride")
_MATRICES = np.dtype([(name, np.int64) for name in _FIELDS])
_NONE_FOUND = 2**64 - 1


def describe(array: Layout) -> np.void:
    """A 3-D array as ``Matrices`` in matrices.cuh."""
    return np.void((*array.shape, *array.element_strides), _MATRICES)


def by_threads(kernel: driver.Kernel, w: Layout, height: int, length: int, threads: int = 128) -> Launch:
    """A launch that gives each height × length patch of ``w`` a thread."""
    return Launch(kernel, ceil_div(_count_patches(w, height, length), threads), threads, 0, (describe(w),))


def by_thread_groups(kernel: driver.Kernel, w: Layout, m: int, *scalars: Any) -> Launch:
    """A launch that gives each m×m block of ``w`` a ``ThreadGroup``, as in thread_group.cuh."""
    width = block_width(m)
    threads = 128 if width <= driver.WARP else 64
    blocks = ceil_div(_count_patches(w, m, m), threads // width)
    return Launch(kernel, blocks, threads, 0, (describe(w),), scalars)


def launch_checked(plan: Launch, w: Array, out: Array, check_finite: bool) -> int | None:
    """Launch a mask kernel. With ``check_finite``, wait for it and return the first non-finite index."""
    first_bad = driver.flag(np.uint64, 0xFF) if check_finite else None
    plan.launch(w, out, first_bad)
    found = _NONE_FOUND if first_bad is None else driver.read(first_bad)
    return None if found == _NONE_FOUND else found


def _count_patches(array: Layout, height: int, length: int) -> int:
    return array.shape[0] * ceil_div(array.shape[1], height) * ceil_div(array.shape[2], length)
