"""Prefetching the next tile a few lines at a time, so that it arrives during this tile's arithmetic."""

from typing import Any

from numba import uint8

from .jit import inline
from .processor import LINE_BYTES
from .simd import pointer, prefetch

# A cursor is a row of integers that walks over equally spaced runs of bytes.
_AT, _END, _LENGTH, _STRIDE, _RUNS, _RATE = range(6)
CURSORS, CURSOR_FIELDS = 3, 6
# More lines at once than the processor can have in flight would only stall it.
_MAX_RATE = 12


@inline
def aim(cursor: Any, address: int, length: int, stride: int, runs: int, steps: int) -> None:
    """Point a cursor at memory that ``steps`` calls of :func:`advance` should cover."""
    cursor[_AT], cursor[_END] = address & -LINE_BYTES, address + length
    cursor[_LENGTH], cursor[_STRIDE], cursor[_RUNS] = length, stride, runs if length > 0 else 0
    cursor[_RATE] = min((length // LINE_BYTES + 1) * runs // steps + 1, _MAX_RATE)


@inline
def advance(cursors: Any) -> None:
    """Prefetch the next few lines of each of the ``CURSORS`` cursors."""
    for index in range(CURSORS):
        _step(cursors + index * CURSOR_FIELDS)


@inline
def _step(cursor: Any) -> None:
    if cursor[_RUNS] > 0:
        at, end = cursor[_AT], cursor[_END]
        stop = min(at + cursor[_RATE] * LINE_BYTES, end)
        while at < stop:
            prefetch(pointer(at, uint8))
            at += LINE_BYTES
        if at >= end:
            cursor[_END] = end = end + cursor[_STRIDE]
            cursor[_RUNS] -= 1
            at = (end - cursor[_LENGTH]) & -LINE_BYTES
        cursor[_AT] = at
