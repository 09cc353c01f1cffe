"""Kronecker-sparse products on the CPU. The arrays' layouts choose a kernel and its plan, which is cached.

Factors are listed in the order of application, except in the exported function. A routine here takes
x, y and the factors.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.arrays import Layout, Routine, accumulator, on_views
from ..runtime.gemm import gemm_routine
from ..runtime.processor import LINE_BYTES
from ..runtime.records import KEPT_PLANS, address, view
from ..runtime.threads import scratch
from . import components, in_place_plans, ks_operands, tiled
from .chunks import for_product, run_chunks

# Up to this batch, most of a tile would be padding.
MAX_GEMV_VECTORS = 4
# Up to this batch, reordering weights that lie close along c does not pay, unless the blocks are tiny.
MAX_UNCOPIED_VECTORS, MIN_UNCOPIED_BLOCK = 256, 16 * 16


def plan_ks_matmul(x: Layout, factors: Sequence[Layout], y: Layout) -> Routine:
    """The routine for x, the factors from the leftmost on, and y."""
    product = _choose_product(x, y, *factors[::-1])
    return lambda x, *others: product(x, *others[::-1])


def multiply(*arrays: np.ndarray) -> None:
    """For x, y and the factors, with one vector in each row of x and y."""
    _choose_product(*[(array.dtype, array.shape, array.strides) for array in arrays])(*map(address, arrays))


@functools.lru_cache(KEPT_PLANS)
def _choose_product(*layouts: Any) -> Routine:
    x, y, *factors = itertools.starmap(Layout, layouts)
    real = accumulator(x.dtype)
    plain = all(a.dtype == factors[0].dtype == real and a.strides[1] == real.itemsize for a in (x, y))
    if plain and x.shape[0] <= MAX_GEMV_VECTORS and all(map(_suits_gemv, factors)):
        return _by_gemv(x, y, factors)
    if takes_in_place(x, y, factors):
        return _in_place(x, y, factors)
    if components.needs_halving(
        ks_operands.patterns_of(factors), real.itemsize, ks_operands.is_batch_last(x)
    ):
        return on_views(view, [x, y, *factors], _by_halves)
    return _by_tiles(x, y, factors)


def takes_in_place(x: Layout, y: Layout, factors: list[Layout]) -> bool:
    """Whether the product suits the kernel of ``in_place.py``, and repays its copy of the weights."""
    patterns = ks_operands.patterns_of(factors)
    return in_place_plans.suits([x, y], patterns, factors) and _copies_weights(factors, x.shape[0])


def _copies_weights(factors: list[Layout], batch: int) -> bool:
    close = all(
        abs(w.strides[2]) < LINE_BYTES and w.shape[1] * w.shape[2] >= MIN_UNCOPIED_BLOCK for w in factors
    )
    return ks_operands.needs_copy(factors, batch, MAX_UNCOPIED_VECTORS if close else ks_operands.SMALL_BATCH)


def _by_tiles(x: Layout, y: Layout, factors: list[Layout]) -> Routine:
    batch, real, patterns = x.shape[0], accumulator(x.dtype), ks_operands.patterns_of(factors)
    tiling = components.cut_into_tiles(patterns, real.itemsize, batch, ks_operands.is_batch_last(x), tiles=2)
    component, copied = tiling.component_of(patterns), _copies_weights(factors, batch)
    description = tiled.describe(
        tiling, [x, y], [ks_operands.block_layout(w) if copied else w for w in factors]
    )
    size, cycles = ks_operands.scratch_bytes(tiling, 2, real), ks_operands.cycles_for(batch, factors)
    slots, routine, count = components.slots(component), gemm_routine(real, 1), tiling.ranges * tiling.sets
    chunks = for_product(batch, tiling.columns, count, cycles)

    def product(*places: int) -> None:
        if copied:
            copies = [ks_operands.in_blocks(view(w, at)) for w, at in zip(factors, places[2:], strict=True)]
            places = (*places[:2], *map(address, copies))
        addresses = np.fromiter(places, np.int64)
        tables = address(description), address(addresses), address(slots), routine
        run_chunks(tiled.forward, (chunks, tables, real), count, cycles, size)

    return product


def _by_halves(x: np.ndarray, y: np.ndarray, *factors: np.ndarray) -> None:
    half = len(factors) // 2
    middle = ks_operands.between_halves(x, factors[half])
    multiply(x, middle, *factors[:half])
    multiply(middle, y, *factors[half:])


def _suits_gemv(w: Layout) -> bool:
    (_, b, c, d), size = w.shape, w.dtype.itemsize
    in_place_plans = zip(w.shape, w.strides, (b * c * d, c * d, d, 1), strict=True)
    contiguous = all(length == 1 or stride == step * size for length, stride, step in in_place_plans)
    return contiguous and (c if d == 1 else d) * size % LINE_BYTES == 0


def _by_gemv(x: Layout, y: Layout, factors: list[Layout]) -> Routine:
    tiling = components.single_vectors(ks_operands.patterns_of(factors))
    description, size = tiled.describe(tiling, [x, y], factors), 2 * tiling.rows * x.dtype.itemsize

    def product(*addresses: int) -> None:
        tiled.gemv(description, np.fromiter(addresses, np.int64), x.dtype, scratch(size))

    return product


def _in_place(x: Layout, y: Layout, factors: list[Layout]) -> Routine:
    plan, cycles = in_place_plans.Forward(x, y, factors), ks_operands.cycles_for(x.shape[0], factors)
    chunks = for_product(x.shape[0], plan.block, plan.components, cycles)

    def product(x: int, y: int, *places: int) -> None:
        copies = plan.weights([*map(view, factors, places)])
        plan.launch(np.array([x, y, 0, *map(address, copies)], np.int64), chunks, cycles)

    return product
