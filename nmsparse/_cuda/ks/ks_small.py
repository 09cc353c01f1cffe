"""Launcher of ks_small.cu: one factor with tiny blocks. Its functions mirror ks_forward's and ks_grad's."""

import functools
import math

import numpy as np

from ..._core.arrays import Routine, accumulator
from ..runtime import driver, partial_sums
from ..runtime.driver import WARP, Array, ceil_div
from ..runtime.launches import PLANS_KEPT, VECTOR_BYTES, Launch, Layout, layout
from .ks_operands import CHANNEL, NO_VIEW, ROW, as_stack, view

MAX_SIDE = 4
THREADS = 128
MAX_WEIGHT_BYTES = 128  # that a thread keeps in registers, beside as many sums
# How many rows a thread should take to pay for loading its weights, or for storing its partial sums.
PRODUCT_STEPS, GRADIENT_STEPS = 16, 32
MAX_PARTIALS = 1024


def suits(w: Array) -> bool:
    return w.shape[1] <= MAX_SIDE and w.shape[2] <= MAX_SIDE


def plan(x: Layout, w: Layout, y: Layout) -> Routine:
    """Plan to overwrite y with x Kᵀ."""
    return _plan(x, None, w, y)[0].routine(x, None, w, y, None)


def gradients(x: Array, w: Array, dy: Array, dx: Array | None) -> Array:
    """Return partial sums of dw, and overwrite dx if given."""
    transposed = w.transpose(0, 2, 1, 3)
    launch, splits = _plan(layout(dy), layout(x), layout(transposed), None if dx is None else layout(dx))
    partials = partial_sums.empty(splits, w)
    launch.launch(dy, x, transposed, dx, partials)
    return partials


@functools.lru_cache(PLANS_KEPT)
def _plan(x: Layout, dy: Layout | None, w: Layout, y: Layout | None) -> tuple[Launch, int]:
    """Plan a launch, in the kernel's own names."""
    a, b, c, d = w.shape
    batch, batch_inner = x.shape[0], x.batch_inner
    vector = VECTOR_BYTES // w.dtype.itemsize
    if not batch_inner:
        vector = math.gcd(vector, d)
        while b * c * vector * w.dtype.itemsize > MAX_WEIGHT_BYTES:
            vector //= 2
    channels, group_threads, rows = (1, WARP, WARP * vector) if batch_inner else (vector, 1, 1)

    threads_per_split = a * d // channels * group_threads
    if dy:
        most = min(ceil_div(2 * partial_sums.WAVE_THREADS, threads_per_split), MAX_PARTIALS)
        splits = min(ceil_div(batch, rows * GRADIENT_STEPS), most)
    else:
        splits = ceil_div(batch, rows * PRODUCT_STEPS)

    def activations(array: Layout | None) -> np.void:
        if array is None:
            return NO_VIEW
        stack = as_stack(array, a, d)
        return view(stack, stack.has_vectors(ROW if batch_inner else CHANNEL, vector))

    # The sums are contiguous in the shape of the caller's weights, of which w is the transpose.
    sums = accumulator(w.dtype)
    dw = Layout(sums, w.shape, tuple(step * sums.itemsize for step in (b * c * d, d, b * d, 1)))
    w_view, dw_view = (view(stack, stack.has_vectors(CHANNEL, channels)) for stack in (w, dw))
    views = activations(x), activations(dy), w_view, activations(y), dw_view
    scalars = np.int64(a * b * c * d), np.int64(a), np.int64(splits)
    flags = batch_inner, y is not None, dy is not None
    kernel = driver.kernel("ks_small.cu", "ks_small", w.dtype, b, c, vector, *flags, THREADS)
    return Launch(kernel, ceil_div(threads_per_split * splits, THREADS), THREADS, 0, views, scalars), splits
