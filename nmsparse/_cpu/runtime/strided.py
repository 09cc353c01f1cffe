"""Strided arrays as kernels see them: an address and a few integers, whatever the dtype and layout."""

from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint8, uint16, uint32, uint64

from .floats import format_of
from .jit import helper, inline
from .records import address, read_record
from .simd import pointer

NONE_FOUND = 2**63 - 1
"""In place of an index, where a kernel met no NaN or infinity."""


class Matrices(NamedTuple):
    """A (batch, rows, columns) array, with strides in bytes."""

    address: int
    format: int
    itemsize: int
    rows: int
    columns: int
    batch_stride: int
    row_stride: int
    column_stride: int


def describe(array: np.ndarray) -> np.ndarray:
    """The fields of :class:`Matrices` in an int64 array, which Numba takes faster than a tuple."""
    fields = (address(array), format_of(array.dtype), array.itemsize, *array.shape[1:], *array.strides)
    return np.array(fields, np.int64)


def first_found(indices: list[int]) -> int | None:
    """The first non-finite index that any part of a job reported."""
    first = min(indices)
    return None if first == NONE_FOUND else first


def word_type(array: np.ndarray) -> np.dtype:
    """The unsigned integer type with the size of the array's entries."""
    return np.dtype(f"u{array.itemsize}")


@inline
def matrices(fields: Any) -> Matrices:
    """The inverse of :func:`describe`."""
    return read_record(Matrices, pointer(fields, int64), 0)


@inline
def address_of(array: Matrices, matrix: int, row: int, column: int) -> int:
    """Where an entry lies."""
    return array.address + matrix * array.batch_stride + row * array.row_stride + column * array.column_stride


@inline
def _copy_words(word: Any, target: Any, source: Any, lines: int, length: int) -> None:
    (to, to_line, to_step), (at, at_line, at_step) = target, source
    for line in range(lines):
        for k in range(length):
            value = pointer(at + line * at_line + k * at_step, word)[0]
            pointer(to + line * to_line + k * to_step, word)[0] = value


@helper
def gather(target: Any, source: Any, rows: int, columns: int, itemsize: int) -> None:
    """Copy a rectangle between two (address, row stride, column stride) places, in the source's order."""
    (to, to_row, to_column), (at, at_row, at_column) = target, source
    if rows > 1 and abs(at_row) < abs(at_column):
        target, source = (to, to_column, to_row), (at, at_column, at_row)
        rows, columns = columns, rows
    if itemsize == 4:
        _copy_words(uint32, target, source, rows, columns)
    elif itemsize == 2:
        _copy_words(uint16, target, source, rows, columns)
    elif itemsize == 8:
        _copy_words(uint64, target, source, rows, columns)
    else:
        _copy_words(uint8, target, source, rows, columns)
