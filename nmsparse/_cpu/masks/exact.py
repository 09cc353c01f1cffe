"""The exact solver: price sweeps across a group of blocks, then shortest augmenting paths in each."""

from typing import Any

import numpy as np
from numba import float32, int32, int64, uint8, uint32

from ..._core.scores import (
    CLAMP,
    DIAGONAL_NOISE,
    LONE_OUTLIER,
    MIN_NOISE,
    SCORE_CEILING,
    TOLERANCE,
    ZOOM,
    ZOOMED_NOISE,
)
from ..runtime.jit import helper, inline
from ..runtime.networks import LANES
from ..runtime.simd import (
    bits,
    clear,
    convert,
    iota,
    load,
    local,
    lowest_bit,
    maximum,
    minimum,
    pointer,
    size,
    smallest,
    splat,
    store,
    view,
    where,
)
from .exact4 import exact4_mask
from .groups import (
    Settings,
    block_kernel,
    block_of,
    cut,
    get,
    kept_row,
    load_scores,
    pad_with_lowest,
    prefetch_next_group,
    put,
    separate_blocks,
    solve_blocks,
    store_mask,
    tile,
)

SWEEPS = 3
_NOISE = np.array(DIAGONAL_NOISE, np.int32)
# In place of a score, for a cell on the wrong side of a move: any gain that involves one is below _NO_MOVE.
_BARRED, _NO_MOVE = 2**30, -(2**29)
_UNREACHED = 2**32 - 1
_ALL_LANES = 2**LANES - 1


@inline
def _diagonal(i: int, d: int, m: int) -> int:
    return i + d if i + d < m else i + d - m


@helper
def _spread_noise(table: Any, noise: Any, m: int) -> None:
    """Fill a table whose entry m + j - i is the noise of cell (i, j)."""
    for d in range(m):
        amount = (noise * _NOISE[d]) >> 10
        put(table, d, amount)
        put(table, d + m, amount)


@helper
def _quantise(scores: Any, magnitudes: Any, noise: Any, m: int, width: Any) -> None:
    for i in range(m):
        for j in range(size(width)):
            cell = i * size(width) + j
            put(scores, cell, convert(get(magnitudes, cell), int32) + get(noise, m - i + j))
    pad_with_lowest(scores, m, width)


@helper
def _magnify(magnitudes: Any, u: Any, v: Any, m: int, width: Any) -> None:
    """Replace the magnitudes by their reduced costs, clamped and enlarged."""
    for i in range(m):
        for j in range(m):
            magnitude = get(magnitudes, i * size(width) + j)
            whole = convert(magnitude, int32)
            reduced = minimum(maximum(whole - get(u, i) - get(v, j), -CLAMP), CLAMP)
            fraction = magnitude - convert(whole, float32)
            put(magnitudes, i * size(width) + j, (convert(reduced + CLAMP, float32) + fraction) * ZOOM)


@helper
def _price_lines(
    prices: Any,
    bounds: Any,
    scores: Any,
    across: int,
    along: int,
    crossing: Any,
    turn: int,
    settings: Settings,
    width: Any,
) -> None:
    """Price each row (or column) halfway between its n-th and (n+1)-th best; ``bounds`` gets the n-th."""
    line, spare = local(int32, width, LANES), local(int32, width, LANES)
    for i in range(settings.m):
        prefetch_next_group(settings, i, turn, 2 * SWEEPS + 1, width)
        for j in range(size(width)):
            put(line, j, get(scores, i * across + j * along) - get(crossing, j))
        above, below = cut(line, spare, settings.n, width)
        put(prices, i, (above >> 1) + (below >> 1))
        put(bounds, i, above)


@helper
def _keep_best(
    kept: Any, counts: Any, scores: Any, bounds: Any, v: Any, settings: Settings, width: Any
) -> None:
    """Keep each row's n best at the column prices ``v``, and count the columns."""
    n, m = settings.n, settings.m
    clear(counts, size(width) * LANES)
    for i in range(m):
        row, bound = scores + i * size(width) * LANES, get(bounds, i)
        room = splat(n, int32, LANES)
        for j in range(size(width)):
            keep = get(row, j) - get(v, j) >= bound
            kept[i * size(width) + j] = bits(keep)
            room -= convert(keep, int32)
            put(counts, j, get(counts, j) + convert(keep, int32))
        # Ties at the bound kept too many. Each row sheds from its own diagonal on, which spreads the load.
        d = 0
        while bits(room < 0):
            j = _diagonal(i, d, m)
            shed = (get(row, j) - get(v, j) == bound) & (room < 0)
            kept[i * size(width) + j] ^= bits(shed)
            room += convert(shed, int32)
            put(counts, j, get(counts, j) - convert(shed, int32))
            d += 1


@inline
def _shortest_path(source: int, short: int, block: Any, graph: Any, parents: Any, width: Any) -> int:
    """Dijkstra over columns, to the nearest one in the bit set ``short``; raise the prices on the way."""
    keepers, entering, prices = graph
    v = load(prices, width)
    distance = where(iota(int32, width) == source, 0, splat(_UNREACHED, uint32, width))
    settled, parent = splat(0, uint32, width), splat(0, int32, width)
    j, reach = source, uint32(0)
    while not (short >> j) & 1:
        # The best gain, over the rows that keep column j, of moving that cell to each other column.
        gain, rows = splat(_NO_MOVE, int32, width), keepers[j]
        while rows:
            row = lowest_bit(rows) * size(width)
            gain = maximum(gain, load(entering + row, width) - block[row + j])
            rows &= rows - 1
        through = view(v - gain + (reach - prices[j]), uint32)
        better = (gain > _NO_MOVE) & (through < distance)
        distance, parent = where(better, through, distance), where(better, j, parent)
        settled = where(iota(int32, width) == j, _UNREACHED, settled)
        reach = smallest(distance | settled)
        nearest = bits((distance | settled) == reach)
        j = lowest_bit(nearest & short if nearest & short else nearest)
    store(prices, v + view(reach - minimum(distance, reach), int32))
    store(parents, parent)
    return j


@inline
def _best_row(block: Any, rows: int, j: int, k: int, width: Any) -> int:
    """Which of a bit set of rows gains most by moving its cell from column j to column k."""
    best = -(2**62)
    while rows:
        i = lowest_bit(rows)
        move = (block[i * size(width) + k] - block[i * size(width) + j]) << 6 | i
        best = move if move > best else best
        rows &= rows - 1
    return best & 63


@helper
def _mend(
    kept: Any, lane: int, block: Any, v: Any, counts: Any, settings: Settings, width: Any, entering: Any
) -> None:
    """Move cells from one block's overfull columns to its short ones, each along a cheapest path."""
    n, m = settings.n, settings.m
    prices, excess, parents = local(int32, width, 1), local(int32, width, 1), local(int32, width, 1)
    keepers, rows = local(int64, width, 1), splat(0, int64, width)  # For each column, a bit set of rows.
    for j in range(size(width)):
        prices[j], excess[j] = v[j * LANES + lane], counts[j * LANES + lane] - n
    real = iota(int32, width) < m
    over, short = bits(load(excess, width) > 0), bits((load(excess, width) < 0) & real)
    for top in range(0, size(width), 32):  # In 32 bits, the lanes line up with those of the scores.
        some_rows = splat(0, uint32, width)
        for i in range(top, min(top + 32, m)):
            row, keep = load(block + i * size(width), width), kept_row(kept, lane, i, width)
            store(entering + i * size(width), where(keep, -_BARRED, maximum(row, -_BARRED)))
            some_rows |= where(keep, splat(1 << (i - top), uint32, width), 0)
        rows |= convert(some_rows, int64) << top
    store(keepers, rows)

    while over:
        source = lowest_bit(over)
        k = _shortest_path(source, short, block, (keepers, entering, prices), parents, width)
        excess[source] -= 1
        excess[k] += 1
        over ^= (excess[source] == 0) << source
        short ^= (excess[k] == 0) << k
        while k != source:
            j = int64(parents[k])
            i = _best_row(block, keepers[j] & ~keepers[k], j, k, width)
            old, new = i * size(width) + j, i * size(width) + k
            entering[old], entering[new] = block[old], -_BARRED
            keepers[j] ^= 1 << i
            keepers[k] ^= 1 << i
            kept[old] ^= 1 << lane
            kept[new] ^= 1 << lane
            k = j
    for j in range(m):
        v[j * LANES + lane] = prices[j]


@helper
def _solve_scores(
    kept: Any, scores: Any, v: Any, lanes: int, settings: Settings, width: Any, work: Any
) -> None:
    """Find the best masks for integer scores, and their column prices, in the bit set ``lanes``."""
    n, m, stride = settings.n, settings.m, size(width)
    u, bounds, counts = local(int32, width, LANES), local(int32, width, LANES), local(int32, width, LANES)
    clear(u, stride * LANES)
    clear(v, stride * LANES)
    for sweep in range(SWEEPS):
        _price_lines(u, bounds, scores, stride, 1, v, 2 * sweep, settings, width)
        _price_lines(v, bounds, scores, 1, stride, u, 2 * sweep + 1, settings, width)
        origin = get(v, 0)  # Only differences matter; this keeps the prices within 32 bits.
        for j in range(m):
            put(v, j, get(v, j) - origin)
    _price_lines(u, bounds, scores, stride, 1, v, 2 * SWEEPS, settings, width)
    _keep_best(kept, counts, scores, bounds, v, settings, width)

    unbalanced = 0
    for j in range(m):
        unbalanced |= bits(get(counts, j) != n) & lanes
    if unbalanced:
        separate_blocks(work, scores, m, width)
    while unbalanced:
        lane = lowest_bit(unbalanced)
        _mend(kept, lane, block_of(work, lane, width), v, counts, settings, width, tile(work, 2, width))
        unbalanced &= unbalanced - 1


@helper
def exact(out: Any, strip: Any, settings: Settings, width: Any, work: Any) -> None:
    """Solve one group of blocks. ``_core/scores.py`` explains the scaling and the second pass."""
    n, m = settings.n, settings.m
    magnitudes, scores, noise_table = pointer(work, float32), tile(work, 1, width), tile(work, 2, width)
    kept, zoomed = local(uint8, width, width), local(uint8, width, width)
    u, v = local(int32, width, LANES), local(int32, width, LANES)

    total = load_scores(magnitudes, strip, m, width, SCORE_CEILING / 2 if settings.signed else SCORE_CEILING)
    noise = convert(maximum(total * (n / m), SCORE_CEILING) * (TOLERANCE / (min(n, m - n) * m)), int32)
    coarse = bits(((noise < MIN_NOISE) | (total < LONE_OUTLIER * SCORE_CEILING)) & (total > 0))
    if settings.signed:
        noise, coarse = splat(MIN_NOISE, int32, LANES), _ALL_LANES
    _spread_noise(noise_table, maximum(noise, MIN_NOISE), m)
    _quantise(scores, magnitudes, noise_table, m, width)
    _solve_scores(kept, scores, v, int64(_ALL_LANES), settings, width, tile(work, 3, width))

    if coarse:
        _price_lines(u, u, scores, size(width), 1, v, 2 * SWEEPS, settings, width)
        _magnify(magnitudes, u, v, m, width)
        _spread_noise(noise_table, splat(ZOOMED_NOISE, int32, LANES), m)
        _quantise(scores, magnitudes, noise_table, m, width)
        _solve_scores(zoomed, scores, v, coarse, settings, width, tile(work, 3, width))
        for cell in range(m * size(width)):
            kept[cell] = (kept[cell] & ~coarse) | (zoomed[cell] & coarse)
    store_mask(out, kept, m, width)


_exact_range = block_kernel(exact)


def exact_mask(w: np.ndarray, n: int, m: int, mask: np.ndarray, check_finite: bool) -> int | None:
    """Write the best masks of ``w``; return the flat index of its first non-finite entry."""
    if m == 4:
        return exact4_mask(w, n, mask)
    return solve_blocks(_exact_range, w, mask, Settings(n, m), cycles_per_cell=8)


def signed_mask(scores: np.ndarray, n: int, m: int, mask: np.ndarray) -> None:
    """Write the best masks of float32 scores in [-1, 1]."""
    solve_blocks(_exact_range, scores, mask, Settings(n, m, signed=True), cycles_per_cell=16)
