"""Kronecker-sparse products on the CPU. The arrays' layouts choose a kernel and its plan, which is cached.

Factors are listed in the order of application, except in the two exported functions. A routine here takes
x, y and the factors.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.arrays import Layout, Routine, accumulator, on_views
from ..runtime.processor import LINE_BYTES
from ..runtime.records import KEPT_PLANS, address, view
from ..runtime.threads import scratch
from . import kernels, operands, sections, steps
from .dense import dense_routine
from .stretches import for_product, run_stretches

# Up to this batch, most of a tile would be padding.
FEW_VECTORS = 4


def plan_ks_matmul(x: Layout, factors: Sequence[Layout], y: Layout) -> Routine:
    """The routine for x, the factors from the leftmost on, and y."""
    product = _choose_product(x, y, *factors[::-1])
    return lambda x, *others: product(x, *others[::-1])


def ks_matmul(x: np.ndarray, factors: Sequence[np.ndarray], y: np.ndarray, batch_last: bool) -> None:
    """Write the product of the chain, leftmost factor first, with the vectors of ``x``."""
    multiply(*((x.T, y.T) if batch_last else (x, y)), *factors[::-1])


def multiply(*arrays: np.ndarray) -> None:
    """For x, y and the factors, with one vector in each row of x and y."""
    _choose_product(*[(array.dtype, array.shape, array.strides) for array in arrays])(*map(address, arrays))


@functools.lru_cache(KEPT_PLANS)
def _choose_product(*layouts: Any) -> Routine:
    x, y, *factors = itertools.starmap(Layout, layouts)
    real = accumulator(x.dtype)
    plain = (
        all(a.dtype == real and a.strides[1] == real.itemsize for a in (x, y)) and factors[0].dtype == real
    )
    if plain and x.shape[0] <= FEW_VECTORS and all(map(_suits_single_vectors, factors)):
        return _by_single_vectors(x, y, factors)
    if steps.suits([x, y], operands.patterns_of(factors), factors):
        return _in_place(x, y, factors)
    if sections.needs_halving(operands.patterns_of(factors), real.itemsize, operands.is_batch_last(x)):
        return on_views(view, [x, y, *factors], _by_halves)
    return _by_tiles(x, y, factors)


def _by_tiles(x: Layout, y: Layout, factors: list[Layout]) -> Routine:
    batch, real, patterns = x.shape[0], accumulator(x.dtype), operands.patterns_of(factors)
    tiling = sections.cut_into_tiles(patterns, real.itemsize, batch, operands.is_batch_last(x), tiles=2)
    section, copied = tiling.section_of(patterns), operands.needs_copy(factors, batch)
    description = kernels.describe(
        tiling, [x, y], [operands.block_layout(w) if copied else w for w in factors]
    )
    size, cycles = operands.scratch_bytes(tiling, 2, real), operands.cycles_for(batch, factors)
    slots, routine, count = sections.slots(section), dense_routine(real, 1), tiling.ranges * tiling.sets
    stretches = for_product(batch, tiling.columns, count, cycles)

    def product(*places: int) -> None:
        if copied:
            copies = [operands.in_blocks(view(w, at)) for w, at in zip(factors, places[2:], strict=True)]
            places = (*places[:2], *map(address, copies))
        addresses = np.fromiter(places, np.int64)
        tables = address(description), address(addresses), address(slots), routine
        run_stretches(kernels.forward, (stretches, tables, real), count, cycles, size)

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


def _by_single_vectors(x: Layout, y: Layout, factors: list[Layout]) -> Routine:
    tiling = sections.single_vectors(operands.patterns_of(factors))
    description, size = kernels.describe(tiling, [x, y], factors), 2 * tiling.rows * x.dtype.itemsize

    def product(*addresses: int) -> None:
        kernels.forward_vectors(description, np.fromiter(addresses, np.int64), x.dtype, scratch(size))

    return product


def _in_place(x: Layout, y: Layout, factors: list[Layout]) -> Routine:
    plan, cycles = steps.Forward(x, y, factors), operands.cycles_for(x.shape[0], factors)
    stretches = for_product(x.shape[0], plan.block, plan.sections, cycles)

    def product(x: int, y: int, *places: int) -> None:
        copies = [steps.in_panels(view(w, at)) for w, at in zip(factors, places, strict=True)]
        plan.launch(np.array([x, y, 0, *map(address, copies)], np.int64), stretches, cycles)

    return product
