"""What the product and the gradient both plan from their arrays' layouts."""

import math
from collections.abc import Sequence

import numpy as np

from ..._core.arrays import Layout, accumulator
from ..runtime.gemm import PANEL_BYTES
from ..runtime.processor import LINE_BYTES
from .components import Patterns, Tiling

# Up to this batch, weights are read where they lie; above it, a reordered copy made for the call pays.
SMALL_BATCH = 32


def patterns_of(factors: Sequence[Layout]) -> Patterns:
    return tuple(w.shape for w in factors)


def is_batch_last(x: Layout) -> bool:
    """Whether memory runs along the batch, and far enough to fill lines."""
    return x.shape[0] >= LINE_BYTES and abs(x.strides[0]) < abs(x.strides[1])


def cycles_for(batch: int, factors: Sequence[Layout]) -> float:
    """About what a product costs."""
    return max(batch, 16) * sum(math.prod(w.shape) * (1 / 16 + 1 / w.shape[2]) for w in factors)


def scratch_bytes(tiling: Tiling, tiles: int, real: np.dtype) -> int:
    """Room for the tiles, and after them for staging."""
    staging = 8 * (tiling.rows + 32) * real.itemsize + tiling.columns * PANEL_BYTES
    return tiles * tiling.rows * tiling.pitch * real.itemsize + staging


def needs_copy(factors: Sequence[Layout], batch: int, small_batch: int = SMALL_BATCH) -> bool:
    """Whether kernels should read copies of the weights by :func:`in_blocks`."""
    return batch > small_batch or any(
        w.dtype != accumulator(w.dtype) or any(stride % w.dtype.itemsize for stride in w.strides)
        for w in factors
    )


def in_blocks(w: np.ndarray) -> np.ndarray:
    """The weights in the type of the sums, block after block."""
    return np.ascontiguousarray(w.transpose(0, 3, 1, 2), accumulator(w.dtype))


def block_layout(w: Layout, row_length: int = 0) -> Layout:
    """The layout, as a factor, of what :func:`in_blocks` gives; or with rows padded to ``row_length``."""
    (_, b, c, d), real = w.shape, accumulator(w.dtype)
    row = (row_length or c) * real.itemsize
    return Layout(real, w.shape, (d * b * row, row, real.itemsize, b * row))


def between_halves(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Room for the vectors that the factor ``w`` takes, ordered like ``x`` and in the type of the sums."""
    a, _, c, d = w.shape
    return np.empty_like(x, accumulator(x.dtype), shape=(len(x), a * c * d))
