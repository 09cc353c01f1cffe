"""What the launchers share to plan a launch once for each layout of its arrays, and then repeat it."""

from typing import Any, NamedTuple

import numpy as np

from . import runtime
from .runtime import WARP, Array, ceil_div

VECTOR_BYTES = 16
PLANS_KEPT = 4096  # by each launcher
RESIDENT_THREADS = 512  # of a multiprocessor, at 128 registers each
RESERVED_SHARED = 1 << 10  # for each block
MAX_WAVES = 4

_STRIDED = np.dtype([("sizes", "i8", 2), ("strides", "i8", 2), ("vectorized", "i8")])


class Layout(NamedTuple):
    """All that a launch plan may know about an array. Plans are cached by it, and hold no data."""

    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    misalignment: int  # bytes past a vector boundary

    @property
    def batch_inner(self) -> bool:
        """Whether the rows of an activation lie closer together in memory than its features."""
        return 0 < abs(self.strides[0]) < abs(self.strides[1])

    @property
    def element_strides(self) -> tuple[int, ...]:
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    def has_vectors(self, axis: int, count: int) -> bool:
        """Whether ``axis`` falls into contiguous runs of ``count`` entries, each aligned as a ``Vector``."""
        size = self.dtype.itemsize
        if count & (count - 1) or self.shape[axis] % count or self.strides[axis] != size:
            return False
        others = [stride for k, stride in enumerate(self.strides) if k != axis and self.shape[k] > 1]
        return all(offset % min(count * size, VECTOR_BYTES) == 0 for offset in (self.misalignment, *others))


def layout(array: Array) -> Layout:
    # Every call comes here for each array, and a named tuple's own constructor takes twice as long.
    return tuple.__new__(
        Layout, (array.dtype, array.shape, array.strides, runtime.address(array) % VECTOR_BYTES)
    )


def strided(matrix: Layout, vectorized: bool = False) -> np.void:
    """Return a matrix's ``Strided``, as in strided.cuh."""
    return np.void((matrix.shape, matrix.element_strides, vectorized), _STRIDED)


def even_slices(count: int, most: int, multiple: int) -> list[slice]:
    """Cut a range into even slices that start at a ``multiple``, and hold at most ``most`` if that is one."""
    slices = ceil_div(count, max(most // multiple, 1) * multiple)
    size = ceil_div(count, slices * multiple) * multiple
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def wave(limits: runtime.Limits, threads: int, shared: int) -> int:
    """Return how many blocks, with that many threads and bytes of shared memory, a card runs at once."""
    by_memory = limits.shared_per_multiprocessor // (shared + RESERVED_SHARED)
    return limits.multiprocessors * max(min(RESIDENT_THREADS // max(threads, 2 * WARP), by_memory), 1)


def best_splits(work: int, blocks: int, per_wave: int, start_cost: int) -> int:
    """Return into how many parts to cut each block's work, so that the blocks come in nearly full waves.

    Starting a block takes as long as ``start_cost`` units of the work.
    """
    most = max(work // start_cost, 1)
    filling = [min(max(waves * per_wave // blocks, 1), most) for waves in range(1, MAX_WAVES + 1)]
    return min(filling, key=lambda n: ceil_div(blocks * n, per_wave) * (ceil_div(work, n) + start_cost))


class Launch(NamedTuple):
    """A launch without its arrays, for a kernel that takes (pointer, view) pairs and then the rest."""

    kernel: runtime.Kernel
    grid: int | tuple[int, int]
    threads: int
    shared: int
    views: tuple[np.void, ...]
    scalars: tuple[Any, ...] = ()

    def launch(self, *arrays: Array | None) -> None:
        """Arrays beyond the views are passed alone, before the scalars."""
        paired = len(self.views)
        args: list[Any] = [None] * (2 * paired)
        args[::2], args[1::2] = arrays[:paired], self.views
        runtime.launch(
            self.kernel, self.grid, self.threads, (*args, *arrays[paired:], *self.scalars), self.shared
        )
