"""How a chain's work is cut up. All of it follows from shapes and layouts, never from the thread count.

A chain falls into independent *components*: the factors' common a splits the features into ranges, and
their common d into interleaved sets. A kernel takes one component of a few vectors at a time, as a tile.
Patterns are listed in the order of application.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ..runtime.gemm import PANEL_LINES, count_steps
from ..runtime.processor import LINE_BYTES

Patterns = tuple[tuple[int, ...], ...]

# With the features contiguous, a component this long still reads whole pages.
COMPONENT_BYTES = 2048
# All tiles of a component together should fit the second-level cache, beside the weights.
TILE_BYTES, WIDE_TILE_BYTES = 256 << 10, 2304 << 10
# A component's tiles may take this much memory, or as much as the chain's weights.
MAX_TILE_BYTES = 16 << 20
MAX_LINES, MAX_LINES_BATCH_LAST, MAX_RUN_LINES = 4, 32, 64
# Rows after a tile's last, which take the transposes' overhang.
SPARE_ROWS = 16
SLOT_OVERHANG = 8


class Tiling(NamedTuple):
    """A chain's components and tiles."""

    factors: int
    ranges: int
    sets: int
    columns: int  # vectors in a tile
    pitch: int
    rows: int  # of the largest tile
    steps: int  # about how many addresses are prefetched during a tile

    def component_of(self, patterns: Patterns) -> Patterns:
        """The patterns of one component."""
        return divided(patterns, self.ranges, self.sets)


def cut_into_tiles(patterns: Patterns, itemsize: int, batch: int, batch_last: bool, tiles: int) -> Tiling:
    """Cut up a chain that keeps ``tiles`` tiles at once."""
    ranges, sets = _count_components(patterns, itemsize, batch_last)
    component = divided(patterns, ranges, sets)
    rows = most_features(component) + SPARE_ROWS
    lines = _count_lines(component, tiles * rows, -(-batch * itemsize // LINE_BYTES), batch_last, tiles)
    line = LINE_BYTES // itemsize
    steps = sum(
        a * d * (lines if b == c == 2 else count_steps(b, -(-lines // PANEL_LINES), c))
        for a, b, c, d in component
    )
    # An odd number of lines between rows spreads them over the cache's sets.
    return Tiling(len(patterns), ranges, sets, lines * line, (lines | 1) * line, rows, steps)


def single_vectors(patterns: Patterns) -> Tiling:
    """One whole vector at a time, in the order of its features."""
    return Tiling(len(patterns), 1, 1, 1, 1, most_features(patterns), 1)


def needs_halving(patterns: Patterns, itemsize: int, batch_last: bool) -> bool:
    """Whether even one component's tiles are out of proportion. Half a chain has more and smaller ones."""
    component = divided(patterns, *_count_components(patterns, itemsize, batch_last))
    return len(patterns) > 1 and _tile_bytes(component) > _allowance(patterns, itemsize)


@functools.lru_cache(maxsize=64)
def slots(component: Patterns) -> np.ndarray:
    """The first factor's input rows by feature, then each factor's output rows in (i, l, j) order."""
    inputs = [np.arange(a * c * d).reshape(a, d, c).transpose(0, 2, 1).ravel() for a, _, c, d in component]
    a, b, _, d = component[-1]
    outputs = [
        following.reshape(a, b, d).transpose(0, 2, 1).ravel()
        for (a, b, _, d), following in zip(component, [*inputs[1:], np.arange(a * b * d)], strict=True)
    ]
    overhang = np.full(SLOT_OVERHANG, inputs[0].size)
    return np.concatenate([inputs[0], overhang, *outputs]).astype(np.uint32)


def transposed(patterns: Patterns) -> Patterns:
    """The patterns of the transposed chain."""
    return tuple((a, c, b, d) for a, b, c, d in reversed(patterns))


def _count_lines(component: Patterns, rows: int, batch_lines: int, batch_last: bool, tiles: int) -> int:
    """The width of tiles that have so many rows together."""
    cached, tolerable = (room // (rows * LINE_BYTES) for room in (TILE_BYTES, WIDE_TILE_BYTES))
    if not batch_last:
        # Whole panels pay even beyond the cache, as long as they leave tiles for several threads.
        lines = max(min(cached, MAX_LINES), min(PANEL_LINES, tolerable, batch_lines // 4), 1)
    elif len(component) == 1 and tiles == 2:
        # Only the inputs are copied, and memory is the faster the longer its runs are.
        lines = max(min(TILE_BYTES // (component[0][2] * LINE_BYTES), tolerable, MAX_RUN_LINES), MAX_LINES)
    else:
        lines = min(max(cached, MAX_LINES), MAX_LINES_BATCH_LAST)
    return min(lines - lines % PANEL_LINES or lines, batch_lines)


def _count_components(patterns: Patterns, itemsize: int, batch_last: bool) -> tuple[int, int]:
    common_a, common_d = (math.gcd(*(pattern[axis] for pattern in patterns)) for axis in (0, 3))
    if batch_last:
        return common_a, common_d
    shortest = min(a * min(b, c) * d for a, b, c, d in patterns) * itemsize
    ranges = max(count for count in divisors(common_a) if count <= max(1, shortest // COMPONENT_BYTES))
    size = _tile_bytes(divided(patterns, ranges, 1))
    if size <= _allowance(patterns, itemsize):
        return ranges, 1
    # A set's features lie apart and are slow to gather, so only the need for memory makes more than one.
    return ranges, min((sets for sets in divisors(common_d) if size <= sets * TILE_BYTES), default=common_d)


def divided(patterns: Patterns, ranges: int, sets: int) -> Patterns:
    return tuple((a // ranges, b, c, d // sets) for a, b, c, d in patterns)


def most_features(patterns: Patterns) -> int:
    return max(a * max(b, c) * d for a, b, c, d in patterns)


def _tile_bytes(component: Patterns) -> int:
    """Of the narrowest tiles that a gradient needs."""
    return (len(component) + 2) * most_features(component) * LINE_BYTES


def _allowance(patterns: Patterns, itemsize: int) -> int:
    return max(MAX_TILE_BYTES, sum(map(math.prod, patterns)) * itemsize)


def divisors(number: int) -> list[int]:
    small = [count for count in range(1, math.isqrt(number) + 1) if number % count == 0]
    return small + [number // count for count in small]
