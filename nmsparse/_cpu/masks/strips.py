"""Moving runs of M×M blocks between a strided matrix and a strip that stays in cache.

Blocks are numbered row by row through the whole batch. A strip holds consecutive blocks side by side:
row i of block b starts at ``i * STRIP_STRIDE + b * m``. The solvers see only strips of float32
magnitudes, so they are compiled once for all dtypes and layouts.
"""

import functools
import math
from typing import Any, NamedTuple

from numba import float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64

from ..runtime.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, SIGNED, from_bfloat16, from_float16
from ..runtime.jit import address_of_routine, helper, inline
from ..runtime.records import read_record
from ..runtime.simd import bits, clear, convert, copy_bytes, load, maximum, pointer, splat, store, view
from ..runtime.strided import Matrices, address_of, gather

STRIP_COLUMNS = 1024
# The slack takes whole-vector accesses at a strip's end, and keeps its rows in different cache sets.
STRIP_STRIDE = STRIP_COLUMNS + 80

# Bit patterns of float32. Magnitudes order like their bits, with NaN above infinity.
MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
# A float64 below this would lose digits in float32.
_SMALLEST_PLAIN = 2.0**-120


@helper
def _segment(w: Matrices, m: int, block: int, stop: int) -> tuple[int, int, int, int, int, int]:
    """The run of blocks from ``block`` to ``stop`` or the end of its row: its length, place and extent."""
    across, down = (w.columns + m - 1) // m, (w.rows + m - 1) // m
    band = block // across
    matrix = band // down
    row, column = (band - matrix * down) * m, (block - band * across) * m
    blocks = min(stop, (band + 1) * across) - block
    return blocks, matrix, row, column, min(m, w.rows - row), min(blocks * m, w.columns - column)


@inline
def start_of_block(w: Matrices, m: int, block: int) -> int:
    """The address of a block's first entry."""
    _, matrix, row, column, _, _ = _segment(w, m, block, block)
    return address_of(w, matrix, row, column)


@inline
def _put(target: Any, values: Any, top: Any) -> Any:
    magnitudes = view(values, int32) & MAGNITUDE
    store(target, view(magnitudes, float32))
    return maximum(top, magnitudes)


@inline
def _either(at: int, is_signed: bool, signed: Any, unsigned: Any) -> Any:
    if is_signed:
        return convert(load(pointer(at, signed), 8), float32)
    return convert(load(pointer(at, unsigned), 8), float32)


@inline
def _read_integers(at: int, signed: bool, itemsize: int) -> Any:
    if itemsize <= 2:
        return _either(at, signed, int8, uint8) if itemsize == 1 else _either(at, signed, int16, uint16)
    return _either(at, signed, int32, uint32) if itemsize == 4 else _either(at, signed, int64, uint64)


@helper
def _convert_row(target: Any, at: int, count: int, format: int, itemsize: int) -> bool:
    """Write the magnitudes of ``count`` contiguous entries, 8 at a time; true if float32 holds them all."""
    top, underflows = splat(0, int32, 8), 0
    if format == FLOAT32:
        for k in range(0, count, 8):
            top = _put(target + k, load(pointer(at, float32) + k, 8), top)
    elif format == BFLOAT16:
        for k in range(0, count, 8):
            top = _put(target + k, from_bfloat16(load(pointer(at, uint16) + k, 8)), top)
    elif format == FLOAT16:
        for k in range(0, count, 8):
            top = _put(target + k, from_float16(load(pointer(at, uint16) + k, 8)), top)
    elif format == FLOAT64:
        for k in range(0, count, 8):
            wide = load(pointer(at, float64) + k, 8)
            underflows |= bits((wide != 0) & (wide < _SMALLEST_PLAIN) & (wide > -_SMALLEST_PLAIN))
            top = _put(target + k, convert(wide, float32), top)
    else:
        for k in range(0, count, 8):
            top = _put(target + k, _read_integers(at + k * itemsize, format == SIGNED, itemsize), top)
    return (underflows | bits(top >= _INFINITY)) == 0


@helper
def _repair_block(target: Any, at: int, stride: int, height: int, length: int, wide: bool) -> tuple[int, int]:
    """Zero a block's non-finite scores and return the first one's place; scale float64 into range."""
    found_row, found_column, exponent = -1, -1, 0
    if wide:
        top = 0.0
        for i in range(height):
            for j in range(length):
                value = abs(pointer(at + i * stride, float64)[j])
                top = value if top < value < math.inf else top
        exponent = math.frexp(top)[1]
    for i in range(height):
        for j in range(length):
            cell = target + i * STRIP_STRIDE + j
            if wide:
                cell[0] = math.ldexp(abs(pointer(at + i * stride, float64)[j]), -exponent)
            if not cell[0] < math.inf:
                cell[0] = 0
                if found_row < 0:
                    found_row, found_column = i, j
    return found_row, found_column


class _Request(NamedTuple):
    """Blocks ``start`` to ``stop``, to be padded with zeros to a multiple of ``unit``."""

    m: int
    start: int
    stop: int
    unit: int
    signed: int  # If so, entries are finite float32, and keep their sign.
    strip: int
    staging: int  # The address of a second strip, with 8-byte entries.
    first: int  # The address of the least flat index of a NaN or infinity, which count as zero.


_MATRICES_FIELDS = len(Matrices._fields)


@functools.cache
def strip_loader() -> int:
    """The address of the routine that fills a strip. It takes the fields of ``Matrices`` and ``_Request``."""
    return address_of_routine(_load_strip, "load_strip")


def _load_strip(fields: Any) -> None:
    w = read_record(Matrices, fields, 0)
    m, start, stop, unit, signed, room, staging, found = read_record(_Request, fields + _MATRICES_FIELDS, 0)
    strip, first, block = pointer(room, float32), pointer(found, int64), start
    while block < stop:
        blocks, matrix, row, column, height, length = _segment(w, m, block, stop)
        target = strip + (block - start) * m
        at, stride = address_of(w, matrix, row, column), w.row_stride
        if w.column_stride != w.itemsize or length % 8:
            source = at, stride, w.column_stride
            at, stride = staging, STRIP_STRIDE * 8
            gather((at, stride, w.itemsize), source, height, length, w.itemsize)
            for i in range(height):
                store(pointer(at + i * stride + length * w.itemsize, uint8), splat(0, uint8, 64))

        plain = True
        for i in range(height):
            line, start_of_line = target + i * STRIP_STRIDE, at + i * stride
            if signed:
                copy_bytes(pointer(line, uint8), pointer(start_of_line, uint8), length * w.itemsize)
            else:
                plain &= _convert_row(line, start_of_line, length, w.format, w.itemsize)
        if not plain:
            for j in range(0, length, m):
                i, k = _repair_block(
                    target + j, at + j * 8, stride, height, min(m, length - j), w.format == FLOAT64
                )
                if i >= 0:
                    first[0] = min(first[0], (matrix * w.rows + row + i) * w.columns + column + j + k)

        block += blocks
        padded = (blocks + (start - stop) % unit if block == stop else blocks) * m
        if height < m or length < padded:
            for i in range(m):
                filled = length if i < height else 0
                clear(target + i * STRIP_STRIDE + filled, padded - filled)


@helper
def store_strip(out: Matrices, strip: Any, m: int, start: int, stop: int) -> None:
    """Copy blocks ``start`` to ``stop`` from a strip, given as bytes, to a contiguous array."""
    block = start
    while block < stop:
        blocks, matrix, row, column, height, length = _segment(out, m, block, stop)
        for i in range(height):
            source = strip + (i * STRIP_STRIDE + (block - start) * m) * out.itemsize
            copy_bytes(
                pointer(address_of(out, matrix, row + i, column), uint8), source, length * out.itemsize
            )
        block += blocks
