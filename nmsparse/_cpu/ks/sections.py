"""How a chain's work is cut up. All of it follows from shapes and layouts, never from the thread count.

A chain falls into independent *sections*: the factors' common a splits the features into ranges, and
their common d into interleaved sets. A kernel takes one section of a few vectors at a time, as a tile.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from .lookahead import LINE_BYTES

Pattern = tuple[int, ...]

# With the features contiguous, a section this long still reads whole pages.
SECTION_BYTES = 2048
# All tiles of a section together should fit the second-level cache, beside the weights.
TILE_BYTES = 256 << 10
MAX_LINES, MAX_LINES_BATCH_LAST, MIN_LINES_BATCH_LAST = 4, 32, 4
# Rows after a tile's last, which take the transposes' overhang.
SPARE_ROWS = 16
SLOT_OVERHANG = 8


class Plan(NamedTuple):
    """The sections and tiles of a chain, whose factors are listed in the order of application."""

    ranges: int
    sets: int
    patterns: tuple[Pattern, ...]  # of one section
    columns: int  # vectors in a tile
    pitch: int
    rows: int  # of the largest tile
    steps: int  # about how often the prefetch cursors advance during a tile
    slots: np.ndarray
    """For each factor, the rows that its inputs are loaded to (first factor only) and its outputs go to."""


@functools.lru_cache(maxsize=256)
def make_plan(patterns: tuple[Pattern, ...], itemsize: int, batch_last: bool, tiles: int) -> Plan:
    """Plan a chain that keeps ``tiles`` tiles at once."""
    common = math.gcd(*(a for a, _, _, _ in patterns))
    sets = math.gcd(*(d for _, _, _, d in patterns)) if batch_last else 1
    shortest = min(a * min(b, c) * d for a, b, c, d in patterns) * itemsize
    wanted = common if batch_last else max(1, shortest // SECTION_BYTES)
    ranges = max(count for count in range(1, min(common, wanted) + 1) if common % count == 0)
    section = tuple((a // ranges, b, c, d // sets) for a, b, c, d in patterns)

    rows = max(a * max(b, c) * d for a, b, c, d in section) + SPARE_ROWS
    lines = TILE_BYTES // (tiles * rows * LINE_BYTES)
    lines = (
        min(max(lines, MIN_LINES_BATCH_LAST), MAX_LINES_BATCH_LAST)
        if batch_last
        else min(max(lines, 1), MAX_LINES)
    )
    line = LINE_BYTES // itemsize
    steps = lines * sum(a * d * -(-b // 6) for a, b, _, d in section)
    # An odd number of lines between rows spreads them over the cache's sets.
    return Plan(ranges, sets, section, lines * line, (lines | 1) * line, rows, steps, _slots(section))


@functools.lru_cache(maxsize=256)
def whole_plan(patterns: tuple[Pattern, ...]) -> Plan:
    """The plan for one whole vector at a time, in the order of its features."""
    rows = max(a * b * d for a, b, _, d in patterns)
    return Plan(1, 1, patterns, 1, 1, rows, 1, np.empty(0, np.uint32))


@functools.lru_cache(maxsize=256)
def transposed_slots(patterns: tuple[Pattern, ...]) -> np.ndarray:
    """:attr:`Plan.slots` of the transposed chain."""
    return _slots(tuple((a, c, b, d) for a, b, c, d in reversed(patterns)))


def _slots(patterns: tuple[Pattern, ...]) -> np.ndarray:
    """The first factor's input rows by feature, then each factor's output rows in (i, l, j) order."""
    inputs = [np.arange(a * c * d).reshape(a, d, c).transpose(0, 2, 1).ravel() for a, _, c, d in patterns]
    a, b, _, d = patterns[-1]
    outputs = [
        following.reshape(a, b, d).transpose(0, 2, 1).ravel()
        for (a, b, _, d), following in zip(patterns, [*inputs[1:], np.arange(a * b * d)], strict=True)
    ]
    overhang = np.full(SLOT_OVERHANG, inputs[0].size)
    return np.concatenate([inputs[0], overhang, *outputs]).astype(np.uint32)
