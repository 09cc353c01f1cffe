"""Greedy rounding and local search: a solver by themselves, and the last two steps of TSENOR."""

from typing import Any

import numpy as np
from numba import float32, int32, uint8

from ..runtime.jit import helper, inline
from ..runtime.networks import LANES
from ..runtime.simd import (
    bits,
    convert,
    count_bits,
    iota,
    lane_of,
    largest,
    load,
    local,
    lowest_bit,
    pointer,
    size,
    splat,
    view,
    where,
)
from .groups import (
    LOWEST,
    Settings,
    block_kernel,
    block_of,
    cut,
    get,
    kept_row,
    load_scores,
    pad_with_lowest,
    put,
    separate_blocks,
    solve_blocks,
    store_mask,
    tile,
)

# Scores lie in [0, 1], so a swap's gain plus 2 is positive, and then floats order like their bits.
_BARRED = -1


@helper
def _make_keys(keys: Any, priority: Any, m: int, width: Any) -> None:
    """Integers in the order of ``priority``, whose low bits rank equal cells by their diagonal."""
    for i in range(m):
        for j in range(m):
            cell = i * size(width) + j
            rank = m - 1 - (j - i if j >= i else j - i + m)
            put(keys, cell, ((view(get(priority, cell), int32) << 1) & -size(width)) ^ (LOWEST + rank))
    pad_with_lowest(keys, m, width)


@helper
def _raise_bars(
    bars: Any, keys: Any, across: int, along: int, crossing: Any, settings: Settings, width: Any
) -> int:
    """Set each line's bar to its n-th best of the cells that clear the crossing bars; say if any moved."""
    line, spare, moved = local(int32, width, LANES), local(int32, width, LANES), 0
    for i in range(settings.m):
        for j in range(size(width)):
            key = get(keys, i * across + j * along)
            put(line, j, where(key >= get(crossing, j), key, LOWEST))
        bar = cut(line, spare, settings.n, width)[0]
        moved |= bits(bar != get(bars, i))
        put(bars, i, bar)
    return moved


@helper
def _round_greedily(kept: Any, keys: Any, settings: Settings, width: Any) -> None:
    """Take cells in falling order while their row and column have room, without sorting them.

    Rows propose their n best cells that no column has refused, and columns refuse all but their n best
    proposals. When rows and columns rank by the same keys, this ends at the greedy choice.
    """
    stride = size(width)
    row_bars, column_bars = local(int32, width, LANES), local(int32, width, LANES)
    for j in range(stride):
        put(row_bars, j, splat(LOWEST, int32, LANES))
        put(column_bars, j, splat(LOWEST, int32, LANES))
    moved = 1
    while moved:
        _raise_bars(row_bars, keys, stride, 1, column_bars, settings, width)
        moved = _raise_bars(column_bars, keys, 1, stride, row_bars, settings, width)
    for i in range(settings.m):
        for j in range(stride):
            key = get(keys, i * stride + j)
            taken = (key >= get(row_bars, i)) & (key >= get(column_bars, j))
            kept[i * stride + j] = bits(taken) if j < settings.m else 0


@inline
def _best_among(values: Any, allowed: Any) -> tuple[int, int]:
    """The bits of the largest allowed value, and its first lane."""
    ranked = where(allowed, view(values, int32), _BARRED)
    best = largest(ranked)
    return best, lowest_bit(bits(ranked == best))


@helper
def _local_search(kept: Any, lane: int, block: Any, settings: Settings, width: Any) -> None:
    """Add one cell a step to one block, directly or by the best swap, until its rows are full."""
    n, m, stride = settings.n, settings.m, size(width)
    real = iota(int32, width) < m
    column_counts, bit = splat(0, uint8, width), 1 << lane
    for i in range(m):
        column_counts += convert(kept_row(kept, lane, i, width), uint8)
    for i in range(m):
        scores = load(block + i * stride, width)
        for _ in range(n - count_bits(bits(kept_row(kept, lane, i, width)))):
            short = (column_counts < n) & real
            unused = (load(kept + i * stride, width) & bit) == 0
            if bits(short & unused):
                j = _best_among(scores, short & unused)[1]
                kept[i * stride + j] ^= bit
            else:
                # Swap: add (i, q) and (p, j), drop (p, q).
                j = lowest_bit(bits(short))
                gains, rows = splat(_BARRED, int32, width), splat(0, int32, width)
                for p in range(m):
                    gain = view(
                        scores - load(block + p * stride, width) + (block[p * stride + j] + float32(2)), int32
                    )
                    allowed = (load(kept + p * stride, width) & (bit & ~kept[p * stride + j])) != 0
                    better = allowed & (gain > gains)
                    gains, rows = where(better, gain, gains), where(better, p, rows)
                q = _best_among(gains, unused)[1]
                p = lane_of(rows, q)
                kept[i * stride + q] ^= bit
                kept[p * stride + j] ^= bit
                kept[p * stride + q] ^= bit
            column_counts += convert(iota(int32, width) == j, uint8)


@helper
def round_and_search(out: Any, priority: Any, scores: Any, settings: Settings, width: Any, work: Any) -> None:
    """Write the masks for a tile of priorities, filled up by ``scores``; ``work`` is two tiles."""
    m, kept, blocks = settings.m, local(uint8, width, width), pointer(work, float32)
    _make_keys(work, priority, m, width)
    _round_greedily(kept, work, settings, width)
    separate_blocks(blocks, scores, m, width)
    for lane in range(LANES):
        _local_search(kept, lane, block_of(blocks, lane, width), settings, width)
    store_mask(out, kept, m, width)


@helper
def greedy(out: Any, strip: Any, settings: Settings, width: Any, work: Any) -> None:
    """Solve one group of blocks by rounding their scores."""
    scores = pointer(work, float32)
    load_scores(scores, strip, settings.m, width, 1.0)
    round_and_search(out, scores, scores, settings, width, tile(work, 1, width))


_greedy_range = block_kernel(greedy)


def greedy_mask(w: np.ndarray, n: int, m: int, mask: np.ndarray, check_finite: bool) -> int | None:
    """Write the greedy masks of ``w``; return the flat index of its first non-finite entry."""
    return solve_blocks(_greedy_range, w, mask, Settings(n, m), cycles_per_cell=12)
