"""Launcher of ks_sum.cu, which adds up the partial sums of dw."""

import functools

import numpy as np

from .. import runtime
from ..runtime import Array, ceil_div

# The batch is split for this many threads at a time, which fill an H100. It is a constant so that the
# order of the sum does not depend on the number of multiprocessors.
WAVE_THREADS = 132 * 512
THREADS = 256
TEAM = 8


def accumulator(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def empty_partials(count: int, w: Array) -> Array:
    return runtime.empty((count, *w.shape), accumulator(w.dtype))


def add_up(partials: Array, carried: Array | None, dw: Array, last: bool) -> Array | None:
    """Add ``partials`` to the sum ``carried`` so far. Return it unrounded, or if ``last`` write it to dw."""
    carry = None if last else runtime.empty(dw.shape, partials.dtype)
    team = TEAM if dw.size < WAVE_THREADS else 1
    args = partials, np.int32(partials.shape[0]), np.int64(dw.size), carried, carry, dw if last else None
    runtime.launch(_kernel(dw.dtype, team), ceil_div(dw.size, THREADS // team), THREADS, args)
    return carry


@functools.cache
def _kernel(dtype: np.dtype, team: int) -> runtime.Kernel:
    return runtime.kernel("ks_sum.cu", "ks_sum", dtype, THREADS, team)
