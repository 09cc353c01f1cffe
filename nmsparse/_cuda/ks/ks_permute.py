"""Launcher of ks_permute.cu, which separates the channels of an activation or interleaves them again."""

import functools

import numpy as np

from ..runtime import driver
from ..runtime.driver import Array, ceil_div
from ..runtime.launches import PLANS_KEPT, VECTOR_BYTES, Launch, Layout, layout, strided

THREADS = 256
MAX_CHANNELS = 12  # that a thread can hold, if they are no whole vectors


def suits(x: Array, width: int, d: int) -> bool:
    """Whether the kernel can move rows that are laid out as (groups, width, d)."""
    vector = VECTOR_BYTES // x.itemsize
    return width % vector == 0 and (d % vector == 0 or d <= MAX_CHANNELS) and layout(x).has_vectors(1, vector)


def permute(source: Array, target: Array, width: int, d: int, separate: bool) -> None:
    """Copy rows of (groups, width, d) to rows of (groups, d, width) if ``separate``, and else the reverse."""
    _plan(layout(source), layout(target), width, d, separate).launch(source, target)


@functools.lru_cache(PLANS_KEPT)
def _plan(source: Layout, target: Layout, width: int, d: int, separate: bool) -> Launch:
    size, (rows, columns) = source.dtype.itemsize, source.shape
    vector = VECTOR_BYTES // size
    channels = d if d % vector else vector
    kernel = driver.kernel("ks_permute.cu", "ks_permute", np.dtype(f"u{size}"), channels, separate)
    blocks = ceil_div(rows * columns // (channels * vector), THREADS)
    return Launch(
        kernel, blocks, THREADS, 0, (strided(source), strided(target)), (np.int64(width), np.int64(d))
    )
