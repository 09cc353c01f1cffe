"""The product with a wrapped matrix, around whichever kernel its core would get alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core.arrays import Layout, Routine, accumulator
from ..._core.packed_operand import Packed
from ..._core.wrapped_steps import Steps
from ..runtime.records import address, view
from .column_pairs import plan_paired
from .gemv import plan_gemv
from .nm_matmul import MAX_GEMV, choose_planner, in_chunks, plan_nm_matmul, suits_amx
from .tiled_matmul import plan_tiled
from .wrapper_products import MAX_SIDE, plan_block_gemv

WORKSPACE_BYTES = 32 << 20
# A launch for right costs more than repeating so many multiply-adds in each of a small core's few items.
REPEATED_TERMS, _SMALL_CORE = 1 << 16, 1 << 20


def plan_wrapped_matmul(
    plan_ks_matmul: Callable[..., Routine],
    x: Layout,
    left: Layout,
    packed: Packed,
    right: Layout,
    y: Layout,
    transposed: bool,
) -> Routine:
    """y = x·(left·W·right)ᵀ, with Wᵀ for W if ``transposed``.

    ``plan_ks_matmul`` is handed in, since the disk cache watches only a kernel's own folder and ``runtime``.
    """
    # An item's outputs are whole blocks and whole groups.
    fits = max(math.lcm(left.shape[1], packed.scheme.m), right.shape[1]) <= MAX_SIDE
    planner = None if suits_amx(x, y) else choose_planner(x, packed, transposed)
    if fits and planner in (plan_tiled, plan_paired):
        in_tiles: Any = planner  # These two also take the factors.
        fused = in_chunks(lambda x, y: in_tiles(x, packed, y, transposed, (left, right)), x, y)
        return lambda x, left, values, bitmap, right, y: fused(x, values, bitmap, y, left, right)
    if fits and planner is plan_gemv:
        return _plan_gemv(x, left, packed, right, y, transposed)
    # The core's kernel takes bfloat16 as it is, or the blocks are too large.
    plan_factor = _plan_one_factor if fits and x.shape[0] <= MAX_GEMV else plan_ks_matmul
    return Steps(plan_factor, plan_nm_matmul, np.empty, view, WORKSPACE_BYTES).plan(
        x, left, packed, right, y, transposed
    )


def _plan_one_factor(x: Layout, factors: Sequence[Layout], y: Layout) -> Routine:
    return plan_block_gemv(x, factors[0], y)


def _plan_gemv(
    x: Layout, left: Layout, packed: Packed, right: Layout, y: Layout, transposed: bool
) -> Routine:
    """Every item of the core reads all of right·x, so a large one has a launch of its own."""
    if right.size * x.shape[0] <= REPEATED_TERMS and packed.values.size <= _SMALL_CORE:
        fused = plan_gemv(x, packed, y, transposed, (left, right))
        return lambda x, left, values, bitmap, right, y: fused(x, values, bitmap, y, left, right)
    z = Layout.contiguous(x.shape, accumulator(x.dtype))
    by_right, by_rest = plan_block_gemv(x, right, z), plan_gemv(z, packed, y, transposed, (left, None))
    size, dtype = z.size, z.dtype

    def multiply(x: int, left: int, values: int, bitmap: int, right: int, y: int) -> None:
        room = np.empty(size, dtype)
        z = address(room)
        by_right(x, right, z)
        by_rest(z, values, bitmap, y, left)

    return multiply
