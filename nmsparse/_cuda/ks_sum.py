"""Launcher of ks_sum.cu, which adds up the partial sums of dw."""

import functools

import numpy as np

from . import runtime
from .runtime import Array, ceil_div

# The batch is split for this many threads at a time, which fill an H100. It is a constant so that the
# order of the sum does not depend on the number of multiprocessors.
WAVE_THREADS = 132 * 512
THREADS = 256
TEAM = 8


def accumulator(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def empty_partials(count: int, w: Array) -> Array:
    return runtime.empty((count, *w.shape), accumulator(w.dtype))


def add_up(partials: Array, carry: Array | None, total: Array) -> None:
    """Overwrite ``total`` with the sum of ``partials`` along the first axis, plus ``carry`` if given."""
    team = TEAM if total.size < WAVE_THREADS else 1
    args = partials, np.int32(partials.shape[0]), np.int64(total.size), carry, total
    runtime.launch(_kernel(total.dtype, team), ceil_div(total.size, THREADS // team), THREADS, args)


@functools.cache
def _kernel(dtype: np.dtype, team: int) -> runtime.Kernel:
    return runtime.kernel("ks_sum.cu", "ks_sum", accumulator(dtype), dtype, THREADS, team)
