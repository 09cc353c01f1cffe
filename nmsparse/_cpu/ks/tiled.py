"""Kronecker-sparse chains: a tile of the batch runs through every factor while it is in cache.

A kernel gets a *description*, which follows from shapes and strides and is cached: a :class:`Tiling`, then
its batches of vectors, then its factors. Each call adds their addresses in that order, 0 for a missing one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint32

from ..._core.arrays import Layout
from ..runtime.floats import format_of
from ..runtime.gemm import PANEL_ROWS
from ..runtime.jit import helper, inline, kernel
from ..runtime.parallel import parallel_kernel
from ..runtime.prefetching import QUEUE_FIELDS, enqueue, reset_queue
from ..runtime.records import as_row, read_record
from ..runtime.simd import itemsize, local, pointer
from ..runtime.tiles import Vectors, line_length, load_tile, store_tile
from .chunks import Chunks, locate
from .components import SLOT_OVERHANG, Tiling
from .factors import Factor, GemmHandle, Tile, add_weight_gradient, apply_factor, apply_to_vector

_TILING_FIELDS, _VECTOR_FIELDS = len(Tiling._fields), len(Vectors._fields)
# The batches of vectors: the input, then the product or its gradient, then the input's gradient.
_X, _Y, _DY, _DX = 0, 1, 1, 2


def describe(tiling: Tiling, batches: Sequence[Layout], factors: Sequence[Layout]) -> np.ndarray:
    """The description of (batch, features) arrays and of factors. Sizes are those of one component."""
    records: list[tuple[int, ...]] = [tiling]
    for dtype, (batch, features), strides, _ in batches:
        features //= tiling.ranges * tiling.sets
        records.append(Vectors(0, format_of(dtype), dtype.itemsize, batch, features, *strides))
    for dtype, (a, b, c, d), strides, _ in factors:
        steps = (stride // dtype.itemsize for stride in strides)
        records.append(Factor(a // tiling.ranges, b, c, d // tiling.sets, *steps))
    return as_row(*records)


class _Operands(NamedTuple):
    """Where a kernel finds the records and the addresses of its arrays."""

    sets: int
    batches: Any
    batch_addresses: Any
    factors: Any
    factor_addresses: Any


@inline
def _open(description: Any, addresses: Any, batches: int) -> tuple[Tiling, _Operands]:
    row, places = pointer(description, int64), pointer(addresses, int64)
    tiling, vectors = read_record(Tiling, row, 0), row + _TILING_FIELDS
    return tiling, _Operands(
        tiling.sets, vectors, places, vectors + batches * _VECTOR_FIELDS, places + batches
    )


@helper
def _vectors(operands: _Operands, index: int, component: int, first: int, count: int) -> Vectors:
    """One component of ``count`` vectors from ``first`` on."""
    whole, sets = read_record(Vectors, operands.batches, index), operands.sets
    _, format, size, _, features, vector_stride, feature_stride = whole
    feature = component // sets * features * sets + component % sets
    address = operands.batch_addresses[index] + first * vector_stride + feature * feature_stride
    return Vectors(address, format, size, count, features, vector_stride, feature_stride * sets)


@inline
def _factor(operands: _Operands, index: int, component: int, real: Any) -> tuple[Any, Factor]:
    """One component of a factor: its first weight and its shape."""
    a, b, c, d, stride_i, stride_j, stride_k, stride_l = read_record(Factor, operands.factors, index)
    offset = component // operands.sets * a * stride_i + component % operands.sets * stride_l
    weights = pointer(operands.factor_addresses[index], real) + offset
    return weights, Factor(a, b, c, d, stride_i, stride_j, stride_k, stride_l * operands.sets)


@helper
def _prefetch_vectors(queue: Any, array: Vectors, steps: int) -> None:
    """Have an array's vectors prefetched, if they are made of contiguous runs."""
    if array.feature_stride == array.itemsize:
        enqueue(
            queue, array.address, array.features * array.itemsize, array.vector_stride, array.batch, steps
        )
    elif array.vector_stride == array.itemsize:
        enqueue(
            queue, array.address, array.batch * array.itemsize, array.feature_stride, array.features, steps
        )


@inline
def _serves_as_tile(array: Vectors, tile: Any) -> bool:
    """Whether an array's features are rows of whole lines, in the tile's type."""
    size = itemsize(tile)
    whole = array.batch % line_length(tile) == 0 and array.feature_stride % size == 0
    return whole and array.itemsize == array.vector_stride == size


@parallel_kernel
def forward(item: int, memory: int, chunks: Any, places: Any, real: Any) -> None:
    """Multiply one component of a chunk of vectors, a tile at a time. Batches: x, y."""
    description, addresses, slot_table, routine = places
    tiling, operands = _open(description, addresses, 2)
    batch = read_record(Vectors, operands.batches, _X).batch
    component, _, start, stop = locate(item, Chunks(*chunks), batch)
    columns, pitch, size = tiling.columns, tiling.pitch, tiling.rows * tiling.pitch
    tiles, gemm = pointer(memory, real), GemmHandle(routine, local(int64, 1, QUEUE_FIELDS))
    for first in range(start, stop, columns):
        length = min(columns, stop - first)
        upcoming = min(columns, stop - first - length)
        x = _vectors(operands, _X, component, first, length)
        y = _vectors(operands, _Y, component, first, length)
        reset_queue(gemm.ahead, description)
        _prefetch_vectors(
            gemm.ahead, _vectors(operands, _X, component, first + length, upcoming), tiling.steps
        )
        _prefetch_vectors(gemm.ahead, y, tiling.steps)

        slots, source = pointer(slot_table, uint32), Tile(tiles, pitch)
        factor = _factor(operands, 0, component, real)[1]
        # One block with one panel of rows reads each input once, so a copy would gain nothing.
        if factor.a * factor.d == 1 and factor.b <= PANEL_ROWS and _serves_as_tile(x, tiles):
            source = Tile(pointer(x.address, real), x.feature_stride // itemsize(tiles))
        else:
            load_tile(tiles, pitch, slots, x, tiles + 2 * size, real)
        slots = slots + (x.features + SLOT_OVERHANG)
        for index in range(tiling.factors):
            target = Tile(tiles + (index + 1) % 2 * size, pitch)
            if index == tiling.factors - 1 and _serves_as_tile(y, tiles):
                target = Tile(pointer(y.address, real), y.feature_stride // itemsize(tiles))
            weights, factor = _factor(operands, index, component, real)
            apply_factor(target, slots, source, length, weights, factor, gemm)
            source, slots = target, slots + factor.a * factor.b * factor.d
        if not _serves_as_tile(y, tiles):
            store_tile(y, source.start, pitch, tiles + 2 * size, real)


@kernel
def gemv(description: Any, addresses: Any, real: Any, memory: Any) -> None:
    """Multiply contiguous vectors one at a time, with no tile and as one component. Batches: x, y."""
    tiling, operands = _open(description, addresses, 2)
    for vector in range(read_record(Vectors, operands.batches, _X).batch):
        source = pointer(_vectors(operands, _X, 0, vector, 1).address, real)
        result = pointer(_vectors(operands, _Y, 0, vector, 1).address, real)
        for index in range(tiling.factors):
            between = pointer(memory, real) + index % 2 * tiling.rows
            target = result if index == tiling.factors - 1 else between
            weights, factor = _factor(operands, index, 0, real)
            apply_to_vector(target, source, weights, factor)
            source = target


@parallel_kernel
def backward(item: int, memory: int, chunks: Any, places: Any, real: Any) -> None:
    """Differentiate one component of a chunk of vectors, a tile at a time.

    Batches: x, dy, dx. Factors: the chain, its transposes, and the sums of dw. ``lowest`` is the first factor
    that the gradient must reach, and ``highest`` the last whose dw is wanted.
    """
    description, addresses, slot_table, transposed_slot_table, routine, lowest, highest = places
    tiling, operands = _open(description, addresses, 3)
    batch, needs_dx = read_record(Vectors, operands.batches, _X).batch, operands.batch_addresses[_DX] != 0
    component, sums_offset, start, stop = locate(item, Chunks(*chunks), batch)
    count, columns, pitch, steps = tiling.factors, tiling.columns, tiling.pitch, 2 * tiling.steps
    size, gemm = tiling.rows * pitch, GemmHandle(routine, local(int64, 1, QUEUE_FIELDS))
    inputs, staging = pointer(memory, real) + 2 * size, pointer(memory, real) + (count + 2) * size
    for first in range(start, stop, columns):
        length = min(columns, stop - first)
        upcoming = min(columns, stop - first - length)
        x = _vectors(operands, _X, component, first, length)
        dy = _vectors(operands, _DY, component, first, length)
        dx = _vectors(operands, _DX, component, first, length)
        reset_queue(gemm.ahead, description)
        _prefetch_vectors(gemm.ahead, _vectors(operands, _DY, component, first + length, upcoming), steps)
        _prefetch_vectors(gemm.ahead, _vectors(operands, _X, component, first + length, upcoming), steps)
        if needs_dx:
            _prefetch_vectors(gemm.ahead, dx, steps)

        # Recompute the factors' inputs: that costs less than a trip to main memory and back.
        load_tile(inputs, pitch, pointer(slot_table, uint32), x, staging, real)
        slots = pointer(slot_table, uint32) + (x.features + SLOT_OVERHANG)
        for index in range(highest):
            weights, factor = _factor(operands, index, component, real)
            source, target = Tile(inputs + index * size, pitch), Tile(inputs + (index + 1) * size, pitch)
            apply_factor(target, slots, source, length, weights, factor, gemm)
            slots = slots + factor.a * factor.b * factor.d

        source, target = Tile(pointer(memory, real), pitch), Tile(pointer(memory, real) + size, pitch)
        load_tile(source.start, pitch, pointer(transposed_slot_table, uint32), dy, staging, real)
        slots = pointer(transposed_slot_table, uint32) + (dy.features + SLOT_OVERHANG)
        for index in range(count - 1, lowest - 1, -1):
            if operands.factor_addresses[2 * count + index]:
                sums, factor = _factor(operands, 2 * count + index, component, real)
                sums, activations = sums + sums_offset // itemsize(sums), inputs + index * size
                add_weight_gradient(sums, source.start, activations, pitch, length, factor, staging, gemm)
            if index > lowest or needs_dx:
                weights, factor = _factor(operands, count + index, component, real)
                apply_factor(target, slots, source, length, weights, factor, gemm)
                source, target, slots = target, source, slots + factor.a * factor.b * factor.d
        if needs_dx:
            store_tile(dx, source.start, pitch, staging, real)
