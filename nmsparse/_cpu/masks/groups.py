"""What the block solvers share: the loop over strips, and groups of blocks laid out one to a lane.

``width`` is m rounded up to a power of two, known at compile time; n and m are not. A *tile* holds one
vector for each cell of a width × width block. ``kept`` holds one byte for each, a bit for each lane.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int32, int64, uint8

from ..._core.scores import block_width
from ..runtime.jit import helper, inline, kernel
from ..runtime.networks import LANES, deinterleave, interleave, middle_pair, sort_line
from ..runtime.records import call_routine
from ..runtime.side_by_side import compile_side_by_side
from ..runtime.simd import Static, load, local, maximum, pointer, prefetch, size, splat, store, view, where
from ..runtime.strided import NONE_FOUND, describe, first_found, matrices
from ..runtime.threads import run_in_parts, scratch
from .strips import MAGNITUDE, STRIP_COLUMNS, STRIP_STRIDE, start_of_block, store_strip, strip_loader

LOWEST = -(2**31)
"""Below every score: what the cells between m and ``width`` hold."""

TILES = 6
"""The tiles in a solver's workspace."""

# Between separated blocks, in values. It keeps them in different sets of the cache.
_BLOCK_GAP = 16
# A strip this short stays in the first-level cache.
_STRIP_CELLS = 4096


class Settings(NamedTuple):
    """The settings of one call, and where the group lies that has this one's place in the next strip."""

    n: int
    m: int
    tau: float = 0.0
    iterations: int = 0
    signed: bool = False
    upcoming: int = 0
    row_stride: int = 0
    span: int = 0  # The bytes of a group's row.


def block_kernel(solve_group: Any, groups: int = 1) -> Callable[..., int]:
    """A kernel that calls ``solve_group(out, strip, settings, width, work)`` for so many groups at a time."""
    together = groups * LANES

    def solve_range(
        w: Any, out: Any, options: Any, width: Any, loader: int, memory: Any, start: int, stop: int
    ) -> int:
        n, m, tau, iterations, signed = options
        source, target = matrices(w), matrices(out)
        staging = int64(memory.ctypes.data)
        strip = pointer(staging + m * STRIP_STRIDE * 8, float32)
        result = pointer(strip + m * STRIP_STRIDE, uint8)
        work = pointer(strip + 2 * m * STRIP_STRIDE, int32)
        step = max(min(STRIP_COLUMNS * m, _STRIP_CELLS) // (m * m * together), 1) * together
        first = local(int64, 1, 1)
        first[0] = NONE_FOUND
        for block in range(start, stop, step):
            end = min(block + step, stop)
            call_routine(loader, (source, (m, block, end, together, signed, strip, staging, first)))
            upcoming, span = start_of_block(source, m, end), LANES * m * source.column_stride
            for column in range(0, (end - block) * m, together * m):
                ahead = upcoming + column * source.column_stride
                settings = Settings(n, m, tau, iterations, signed, ahead, source.row_stride, span)
                solve_group(result + column * target.itemsize, strip + column, settings, width, work)
            store_strip(target, result, m, block, end)
        return first[0]

    solve_range.__qualname__ = f"{solve_group.__name__}_range"
    return kernel(solve_range)


def solve_blocks(
    solve_range: Callable[..., int],
    w: np.ndarray,
    out: np.ndarray,
    settings: Settings,
    cycles_per_cell: float,
    static: int | None = None,
) -> int | None:
    """Run a :func:`block_kernel` on all threads; ``static`` replaces the width as its template argument."""
    m = settings.m
    blocks, width, scratch_bytes = _measure(w.shape, m)
    arguments = describe(w), describe(out), settings[:5], Static(static or width)
    if not strip_loader.cache_info().currsize:
        compile_side_by_side(lambda: solve_range(*arguments, 0, scratch(0), 0, 0), strip_loader)
    loader = strip_loader()

    def solve_groups(start: int, stop: int) -> int:
        return solve_range(
            *arguments, loader, scratch(scratch_bytes), start * LANES, min(stop * LANES, blocks)
        )

    return first_found(run_in_parts(solve_groups, -(-blocks // LANES), blocks * m * m * cycles_per_cell))


@functools.lru_cache(maxsize=256)
def _measure(shape: tuple[int, int, int], m: int) -> tuple[int, int, int]:
    """The number of blocks, their width, and the bytes of a thread's strips and tiles."""
    (batch, rows, columns), width = shape, block_width(m)
    blocks = batch * -(-rows // m) * -(-columns // m)
    return blocks, width, 16 * m * STRIP_STRIDE + TILES * width * width * LANES * 4


@inline
def get(vectors: Any, index: int) -> Any:
    """The vector at ``index`` of a line or a tile."""
    return load(vectors + index * LANES, LANES)


@inline
def put(vectors: Any, index: int, value: Any) -> None:
    """Set the vector at ``index`` of a line or a tile."""
    store(vectors + index * LANES, value)


@inline
def tile(work: Any, index: int, width: Any) -> Any:
    """One of the workspace's tiles."""
    return work + index * size(width) * size(width) * LANES


@inline
def prefetch_next_group(settings: Settings, row: int, part: int, parts: int, width: Any) -> None:
    """Prefetch one of a few parts of a row of the upcoming group. All at once would stall the solver."""
    count = size(width) // 8
    for k in range(count):
        offset = (part * count + k) * settings.span // (parts * count)
        prefetch(pointer(settings.upcoming + row * settings.row_stride + offset, uint8))


@inline
def scale_to(ceiling: float, top: Any) -> tuple[Any, Any]:
    """Two factors that take ``top`` to ``ceiling``; a single one could overflow or be subnormal."""
    first = where(top > 2.0**40, 2.0**-64, where(top < 2.0**-40, 2.0**64, splat(1, float32, LANES)))
    return first, ceiling / where(top > 0, top * first, 1)


@helper
def load_scores(scores: Any, strip: Any, m: int, width: Any, ceiling: float) -> Any:
    """Fill a tile from a strip, with each block scaled to a maximum of ``ceiling``; return their sums."""
    top = splat(0, int32, LANES)
    for i in range(m):
        row = scores + i * size(width) * LANES
        for j in range(0, size(width), 4):
            interleave(row + j * LANES, strip + i * STRIP_STRIDE + j, m)
        for j in range(m, size(width)):
            put(row, j, splat(0, float32, LANES))
        for j in range(size(width)):
            top = maximum(top, view(get(row, j), int32) & MAGNITUDE)

    first, second = scale_to(ceiling, view(top, float32))
    total = splat(0, float32, LANES)
    for i in range(m):
        row, row_total = scores + i * size(width) * LANES, splat(0, float32, LANES)
        for j in range(size(width)):
            score = get(row, j) * first * second
            put(row, j, score)
            row_total += score
        total += row_total
    return total


@helper
def pad_with_lowest(keys: Any, m: int, width: Any) -> None:
    """Make the cells beyond m lose every comparison."""
    if m < size(width):
        for i in range(size(width)):
            for j in range(m if i < m else 0, size(width)):
                put(keys, i * size(width) + j, splat(LOWEST, int32, LANES))


@inline
def cut(line: Any, spare: Any, n: int, width: Any) -> tuple[Any, Any]:
    """A line's n-th and (n+1)-th largest. Only ``spare`` is indexed by n, so the line stays in registers."""
    if 2 * n == size(width):
        return middle_pair(line, width)
    sort_line(spare, line, width)
    return get(spare, n - 1), get(spare, n)


@inline
def block_of(blocks: Any, lane: int, width: Any) -> Any:
    """One of the blocks that :func:`separate_blocks` wrote."""
    return blocks + lane * (size(width) * size(width) + _BLOCK_GAP)


@helper
def separate_blocks(blocks: Any, source: Any, m: int, width: Any) -> None:
    """Rewrite a tile as one row-major block after another, for steps that differ from block to block.

    They take up to two tiles.
    """
    for cell in range(0, m * size(width), 4):
        deinterleave(blocks + cell, size(width) * size(width) + _BLOCK_GAP, source + cell * LANES)


@inline
def kept_row(kept: Any, lane: int, i: int, width: Any) -> Any:
    """Which cells of one block's row are kept."""
    return (load(kept + i * size(width), width) & (1 << lane)) != 0


@helper
def store_mask(out: Any, kept: Any, m: int, width: Any) -> None:
    """Write a group's masks to a strip of bytes. Each block overwrites its left neighbour's padding."""
    for i in range(m):
        row = load(kept + i * size(width), width)
        for lane in range(LANES):
            store(out + i * STRIP_STRIDE + lane * m, (row >> lane) & 1)
