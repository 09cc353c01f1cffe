"""The exact solver for M = 4, which compares all masks by meeting in the middle.

The best top two rows and the best bottom two are found for each way of filling the columns, and then
joined: 2:4 has 90 masks, but only 19 such ways.
"""

import functools
import itertools
from typing import Any

import numpy as np
from numba import float32, int32, types, uint8

from ..runtime.jit import inline
from ..runtime.networks import LANES, emit_line, interleave
from ..runtime.simd import Vector, local, maximum, primitive, splat, store, view
from .groups import Settings, block_kernel, get, put, scale_to, solve_blocks
from .strips import STRIP_STRIDE


@primitive
def _best_mask(scores: Any, static_n: Any) -> Any:
    """Each lane's best mask, with cell (i, j) as bit 4i + j."""
    n, result = static_n.literal_value, Vector(types.int32, LANES)

    def emit(context: Any, builder: Any, address: Any, _: Any) -> Any:
        cells = emit_line(builder, address, 16)

        # An option is (column counts, sum of scores, mask bits).
        def join(first: Any, second: Any) -> Any:
            counts = tuple(a + b for a, b in zip(first[0], second[0], strict=True))
            return counts, builder.fadd(first[1], second[1]), builder.or_(first[2], second[2])

        def best_by_counts(options: Any) -> dict[Any, Any]:
            best: dict[Any, Any] = {}
            for counts, total, mask in options:
                if counts in best:
                    wins = builder.fcmp_ordered(">", total, best[counts][1])
                    total = builder.select(wins, total, best[counts][1])
                    mask = builder.select(wins, mask, best[counts][2])
                best[counts] = counts, total, mask
            return best

        def cell(i: int, j: int) -> Any:
            bit = context.get_value_type(result)([1 << (4 * i + j)] * LANES)
            return tuple(int(k == j) for k in range(4)), cells[4 * i + j], bit

        rows = [
            [
                functools.reduce(join, chosen)
                for chosen in itertools.combinations([cell(i, j) for j in range(4)], n)
            ]
            for i in range(4)
        ]
        top, bottom = (
            best_by_counts(itertools.starmap(join, itertools.product(*rows[i : i + 2]))) for i in (0, 2)
        )
        rests = {counts: tuple(n - count for count in counts) for counts in top}
        whole = (join(top[counts], bottom[rest]) for counts, rest in rests.items() if rest in bottom)
        return best_by_counts(whole)[(n,) * 4][2]

    return result, emit


@inline
def exact4(out: Any, strip: Any, settings: Settings, static_n: Any, work: Any) -> None:
    """Solve one group of 4×4 blocks."""
    scores, top = local(float32, 16, LANES), splat(0, int32, LANES)
    for i in range(4):
        interleave(scores + 4 * i * LANES, strip + i * STRIP_STRIDE, 4)
    for cell in range(16):
        top = maximum(top, view(get(scores, cell), int32))
    into_range = scale_to(1.0, view(top, float32))[0]
    for cell in range(16):
        put(scores, cell, get(scores, cell) * into_range)
    mask = _best_mask(scores, static_n)
    for i in range(4):
        # The product copies a row's bit j to bit 8j, which makes four bytes of each lane.
        store(out + i * STRIP_STRIDE, view((((mask >> 4 * i) & 15) * 0x204081) & 0x1010101, uint8))


_exact4_range = block_kernel(exact4)


def exact4_mask(w: np.ndarray, n: int, mask: np.ndarray) -> int | None:
    """Write the best n:4 masks of ``w``; return the flat index of its first non-finite entry."""
    return solve_blocks(_exact4_range, w, mask, Settings(n, 4), cycles_per_cell=2, static=n)
