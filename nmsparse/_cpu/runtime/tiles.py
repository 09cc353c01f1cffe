"""Moving a few vectors of a batch between a strided array and a tile that stays in cache.

A tile has one row for each feature and one column for each vector, whatever the array's layout, in the
type that sums are kept in. Rows are ``pitch`` values apart, and ``slots`` gives each feature its row.
"""

from typing import Any, NamedTuple

from numba import float32, uint8, uint16

from .floats import BFLOAT16, from_bfloat16, from_float16, to_bfloat16, to_float16
from .jit import helper, inline, noinline
from .networks import columns_of
from .processor import LINE_BYTES
from .simd import clear, copy_bytes, itemsize, lane_of, load, pointer, splat, store


class Vectors(NamedTuple):
    """``batch`` vectors of ``features`` entries, with strides in bytes."""

    address: int
    format: int
    itemsize: int
    batch: int
    features: int
    vector_stride: int
    feature_stride: int


@inline
def line_length(tile: Any) -> int:
    """The values in a cache line."""
    return LINE_BYTES // itemsize(tile)


@inline
def _widen(words: Any, format: int) -> Any:
    return from_bfloat16(words) if format == BFLOAT16 else from_float16(words)


@inline
def _narrow(values: Any, format: int) -> Any:
    return to_bfloat16(values) if format == BFLOAT16 else to_float16(values)


@helper
def read_run(target: Any, at: int, stride: int, count: int, array: Vectors, real: Any) -> None:
    """Widen ``count`` of the array's entries, ``stride`` bytes apart, into adjacent values."""
    if array.itemsize == 2:
        whole = count // 8 * 8 if stride == 2 else 0
        for k in range(0, whole, 8):
            store(pointer(target, float32) + k, _widen(load(pointer(at, uint16) + k, 8), array.format))
        for k in range(whole, count):
            target[k] = lane_of(_widen(load(pointer(at + k * stride, uint16), 1), array.format), 0)
    elif stride == array.itemsize:
        copy_bytes(pointer(target, uint8), pointer(at, uint8), count * stride)
    else:
        for k in range(count):
            target[k] = pointer(at + k * stride, real)[0]


@helper
def write_run(at: int, stride: int, source: Any, count: int, array: Vectors, real: Any) -> None:
    """The inverse of :func:`read_run`."""
    if array.itemsize == 2:
        whole = count // 8 * 8 if stride == 2 else 0
        for k in range(0, whole, 8):
            store(pointer(at, uint16) + k, _narrow(load(pointer(source, float32) + k, 8), array.format))
        for k in range(whole, count):
            store(pointer(at + k * stride, uint16), _narrow(splat(source[k], float32, 1), array.format))
    elif stride == array.itemsize:
        copy_bytes(pointer(at, uint8), pointer(source, uint8), count * stride)
    else:
        for k in range(count):
            pointer(at + k * stride, real)[0] = source[k]


@inline
def staging_pitch(features: int) -> int:
    """The distance between the 8 rows of the buffer that converts ragged, strided or half vectors."""
    return (features + 15) // 16 * 16 + 16


@inline
def _runs_along_batch(array: Vectors) -> bool:
    return array.batch > 1 and abs(array.vector_stride) < abs(array.feature_stride)


@inline
def _is_plain(array: Vectors, rows: int, tile: Any) -> bool:
    size = itemsize(tile)
    whole = rows == 8 and array.features % 8 == 0
    return whole and array.itemsize == array.feature_stride == size and array.vector_stride % size == 0


@noinline
def load_tile(tile: Any, pitch: int, slots: Any, array: Vectors, staging: Any, real: Any) -> None:
    """Fill a tile, with zeros after the last vector up to a whole line, or up to the pitch."""
    padded = min(-(-array.batch // line_length(tile)) * line_length(tile), pitch)
    if _runs_along_batch(array):
        for feature in range(array.features):
            row, at = tile + slots[feature] * pitch, array.address + feature * array.feature_stride
            read_run(row, at, array.vector_stride, array.batch, array, real)
            if padded > array.batch:
                clear(row + array.batch, padded - array.batch)
        return
    for column in range(0, padded, 8):
        at, rows = array.address + column * array.vector_stride, max(0, min(8, array.batch - column))
        source, stride = pointer(at, real), array.vector_stride // itemsize(tile)
        if not _is_plain(array, rows, tile):
            source, stride = staging, staging_pitch(array.features) if rows else 0
            for row in range(rows):
                vector = at + row * array.vector_stride
                read_run(staging + row * stride, vector, array.feature_stride, array.features, array, real)
            clear(staging + rows * stride, (8 - rows) * stride if rows else array.features)
        for feature in range(0, array.features, 8):
            square = columns_of(source + feature, stride)
            for k in range(8):
                store(tile + (slots[feature + k] * pitch + column), square[k])


@noinline
def store_tile(array: Vectors, tile: Any, pitch: int, staging: Any, real: Any) -> None:
    """Write out a tile whose rows are in the order of the features."""
    if _runs_along_batch(array):
        for feature in range(array.features):
            at = array.address + feature * array.feature_stride
            write_run(at, array.vector_stride, tile + feature * pitch, array.batch, array, real)
        return
    for column in range(0, array.batch, 8):
        at, rows = array.address + column * array.vector_stride, min(8, array.batch - column)
        plain = _is_plain(array, rows, tile)
        target = pointer(at, real) if plain else staging
        stride = array.vector_stride // itemsize(tile) if plain else staging_pitch(array.features)
        for feature in range(0, array.features, 8):
            square = columns_of(tile + (feature * pitch + column), pitch)
            for k in range(8):
                store(target + (k * stride + feature), square[k])
        if not plain:
            for row in range(rows):
                vector = at + row * array.vector_stride
                write_run(vector, array.feature_stride, staging + row * stride, array.features, array, real)
