"""How a chain's work is cut up. All of it follows from shapes and layouts, never from the thread count.

A chain falls into independent *sections*: the factors' common a splits the features into ranges, and
their common d into interleaved sets. A kernel takes one section of a few vectors at a time, as a tile.
Patterns are listed in the order of application.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ..processor import LINE_BYTES

Patterns = tuple[tuple[int, ...], ...]

# With the features contiguous, a section this long still reads whole pages.
SECTION_BYTES = 2048
# All tiles of a section together should fit the second-level cache, beside the weights.
TILE_BYTES = 256 << 10
# A section's tiles may take this much memory, or as much as the chain's weights.
MAX_TILE_BYTES = 16 << 20
MAX_LINES, MAX_LINES_BATCH_LAST, MIN_LINES_BATCH_LAST = 4, 32, 4
# Rows after a tile's last, which take the transposes' overhang.
SPARE_ROWS = 16
SLOT_OVERHANG = 8


class Tiling(NamedTuple):
    """A chain's sections and tiles."""

    factors: int
    ranges: int
    sets: int
    columns: int  # vectors in a tile
    pitch: int
    rows: int  # of the largest tile
    steps: int  # about how often the prefetch cursors advance during a tile

    def section_of(self, patterns: Patterns) -> Patterns:
        """The patterns of one section."""
        return _divided(patterns, self.ranges, self.sets)


def cut_into_tiles(patterns: Patterns, itemsize: int, batch_last: bool, tiles: int) -> Tiling:
    """Cut up a chain that keeps ``tiles`` tiles at once."""
    ranges, sets = _count_sections(patterns, itemsize, batch_last)
    section = _divided(patterns, ranges, sets)
    rows = _most_features(section) + SPARE_ROWS
    lines = TILE_BYTES // (tiles * rows * LINE_BYTES)
    lines = (
        min(max(lines, MIN_LINES_BATCH_LAST), MAX_LINES_BATCH_LAST)
        if batch_last
        else min(max(lines, 1), MAX_LINES)
    )
    line = LINE_BYTES // itemsize
    steps = lines * sum(a * d * -(-b // 6) for a, b, _, d in section)
    # An odd number of lines between rows spreads them over the cache's sets.
    return Tiling(len(patterns), ranges, sets, lines * line, (lines | 1) * line, rows, steps)


def single_vectors(patterns: Patterns) -> Tiling:
    """One whole vector at a time, in the order of its features."""
    return Tiling(len(patterns), 1, 1, 1, 1, _most_features(patterns), 1)


def needs_halving(patterns: Patterns, itemsize: int, batch_last: bool) -> bool:
    """Whether even one section's tiles are out of proportion. Half a chain has more and smaller sections."""
    section = _divided(patterns, *_count_sections(patterns, itemsize, batch_last))
    return len(patterns) > 1 and _tile_bytes(section) > _allowance(patterns, itemsize)


@functools.lru_cache(maxsize=64)
def slots(section: Patterns) -> np.ndarray:
    """The first factor's input rows by feature, then each factor's output rows in (i, l, j) order."""
    inputs = [np.arange(a * c * d).reshape(a, d, c).transpose(0, 2, 1).ravel() for a, _, c, d in section]
    a, b, _, d = section[-1]
    outputs = [
        following.reshape(a, b, d).transpose(0, 2, 1).ravel()
        for (a, b, _, d), following in zip(section, [*inputs[1:], np.arange(a * b * d)], strict=True)
    ]
    overhang = np.full(SLOT_OVERHANG, inputs[0].size)
    return np.concatenate([inputs[0], overhang, *outputs]).astype(np.uint32)


def transposed(patterns: Patterns) -> Patterns:
    """The patterns of the transposed chain."""
    return tuple((a, c, b, d) for a, b, c, d in reversed(patterns))


def _count_sections(patterns: Patterns, itemsize: int, batch_last: bool) -> tuple[int, int]:
    common_a, common_d = (math.gcd(*(pattern[axis] for pattern in patterns)) for axis in (0, 3))
    if batch_last:
        return common_a, common_d
    shortest = min(a * min(b, c) * d for a, b, c, d in patterns) * itemsize
    ranges = max(count for count in _divisors(common_a) if count <= max(1, shortest // SECTION_BYTES))
    size = _tile_bytes(_divided(patterns, ranges, 1))
    if size <= _allowance(patterns, itemsize):
        return ranges, 1
    # A set's features lie apart and are slow to gather, so only the need for memory makes more than one.
    return ranges, min((sets for sets in _divisors(common_d) if size <= sets * TILE_BYTES), default=common_d)


def _divided(patterns: Patterns, ranges: int, sets: int) -> Patterns:
    return tuple((a // ranges, b, c, d // sets) for a, b, c, d in patterns)


def _most_features(patterns: Patterns) -> int:
    return max(a * max(b, c) * d for a, b, c, d in patterns)


def _tile_bytes(section: Patterns) -> int:
    """Of the narrowest tiles that a gradient needs."""
    return (len(section) + 2) * _most_features(section) * LINE_BYTES


def _allowance(patterns: Patterns, itemsize: int) -> int:
    return max(MAX_TILE_BYTES, sum(map(math.prod, patterns)) * itemsize)


def _divisors(number: int) -> list[int]:
    small = [count for count in range(1, math.isqrt(number) + 1) if number % count == 0]
    return small + [number // count for count in small]
