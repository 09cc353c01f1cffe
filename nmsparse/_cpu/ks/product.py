"""Kronecker-sparse products on the CPU. The arrays' layouts choose a kernel and its plan, which is cached.

Factors are listed in the order of application, except in :func:`ks_matmul`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._arrays import accumulator
from ..processor import LINE_BYTES
from ..records import KEPT_PLANS, address
from ..threads import aligned_zeros, run_in_parts, scratch
from . import kernels, operands, sections
from .kernels import Layout

# Up to this batch, most of a tile would be padding.
FEW_VECTORS = 4
# The block-diagonal kernel streams all the weights for every few vectors, so they must stay in cache.
MAX_BLOCK_DIAGONAL_BYTES = 256 << 10

_Product = Callable[..., None]
"""It takes x, y and the factors."""


def ks_matmul(x: np.ndarray, factors: Sequence[np.ndarray], y: np.ndarray, batch_last: bool) -> None:
    """Write the product of the chain, leftmost factor first, with the vectors of ``x``."""
    multiply(*((x.T, y.T) if batch_last else (x, y)), *factors[::-1])


def multiply(*arrays: np.ndarray) -> None:
    """For x, y and the factors, with one vector in each row of x and y."""
    _choose_product(*[(array.dtype, array.shape, array.strides) for array in arrays])(*arrays)


@functools.lru_cache(KEPT_PLANS)
def _choose_product(*layouts: Any) -> _Product:
    x, y, *factors = map(Layout._make, layouts)
    real = accumulator(x.dtype)
    plain = (
        all(a.dtype == real and a.strides[1] == real.itemsize for a in (x, y)) and factors[0].dtype == real
    )
    if plain and x.shape[0] <= FEW_VECTORS and all(map(_suits_single_vectors, factors)):
        return _by_single_vectors(x, y, factors)
    if plain and len(factors) == 1 and _suits_block_diagonal(x, y, factors[0]):
        return functools.partial(_by_block_diagonal, operands.cycles_for(x.shape[0], factors))
    if sections.needs_halving(operands.patterns_of(factors), real.itemsize, operands.is_batch_last(x)):
        return _by_halves
    return _by_tiles(x, y, factors)


def _by_tiles(x: Layout, y: Layout, factors: list[Layout]) -> _Product:
    batch, real, patterns = x.shape[0], accumulator(x.dtype), operands.patterns_of(factors)
    tiling = sections.cut_into_tiles(patterns, real.itemsize, operands.is_batch_last(x), tiles=2)
    section, copied = tiling.section_of(patterns), operands.needs_copy(factors, batch)
    description = kernels.describe(
        tiling, [x, y], [operands.block_layout(w) if copied else w for w in factors]
    )
    items = tiling.ranges * tiling.sets * -(-batch // tiling.columns)
    size, cycles = operands.scratch_bytes(tiling, 2, real), operands.cycles_for(batch, factors)
    slots = sections.slots(section)

    def product(*arrays: np.ndarray) -> None:
        if copied:
            arrays = (*arrays[:2], *map(operands.in_blocks, arrays[2:]))
        addresses = np.fromiter(map(address, arrays), np.int64)

        def run(start: int, stop: int) -> None:
            kernels.forward(description, addresses, slots, real, scratch(size), start, stop)

        run_in_parts(run, items, cycles)

    return product


def _by_halves(x: np.ndarray, y: np.ndarray, *factors: np.ndarray) -> None:
    half = len(factors) // 2
    middle = operands.between_halves(x, factors[half])
    multiply(x, middle, *factors[:half])
    multiply(middle, y, *factors[half:])


def _suits_single_vectors(w: Layout) -> bool:
    (_, b, c, d), size = w.shape, w.dtype.itemsize
    steps = zip(w.shape, w.strides, (b * c * d, c * d, d, 1), strict=True)
    contiguous = all(length == 1 or stride == step * size for length, stride, step in steps)
    return contiguous and (c if d == 1 else d) * size % LINE_BYTES == 0


def _by_single_vectors(x: Layout, y: Layout, factors: list[Layout]) -> _Product:
    tiling = sections.single_vectors(operands.patterns_of(factors))
    description, size = kernels.describe(tiling, [x, y], factors), 2 * tiling.rows * x.dtype.itemsize

    def product(*arrays: np.ndarray) -> None:
        kernels.forward_vectors(
            description, np.fromiter(map(address, arrays), np.int64), x.dtype, scratch(size)
        )

    return product


def _suits_block_diagonal(x: Layout, y: Layout, w: Layout) -> bool:
    (_, b, _, d), size = w.shape, w.dtype.itemsize
    whole_lines = d == 1 and b * size % LINE_BYTES == 0
    whole_strides = x.strides[0] % size == y.strides[0] % size == 0
    cached = math.prod(w.shape) * size <= MAX_BLOCK_DIAGONAL_BYTES
    return whole_lines and whole_strides and cached and x.shape[0] > operands.SMALL_BATCH


def _by_block_diagonal(cycles: float, x: np.ndarray, y: np.ndarray, w: np.ndarray) -> None:
    (a, _, c, _), size = w.shape, w.itemsize
    lines = w.reshape(a, -1, LINE_BYTES // size, c).swapaxes(2, 3)
    aligned = aligned_zeros(lines.shape, w.dtype)
    aligned[...] = lines
    arguments = address(x), x.strides[0] // size, address(y), y.strides[0] // size, aligned, w.dtype
    run_in_parts(functools.partial(kernels.forward_block_diagonal, *arguments), len(x), cycles)
