"""Kronecker-sparse chains: a tile of the batch runs through every factor while it is in cache.

A kernel gets a *description*, which follows from shapes and strides and is cached: a :class:`Tiling`, then
its batches of vectors, then its factors. Each call adds their addresses in that order, 0 for a missing one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint32

from ..._arrays import Layout
from ..formats import format_of
from ..jit import inline, kernel
from ..lookahead import CURSOR_FIELDS, CURSORS
from ..records import as_row, read_record
from ..simd import clear, local, pointer
from ..tiles import Vectors, load_tile, look_ahead, store_tile
from .factors import Factor, add_weight_gradient, apply_block_diagonal, apply_factor, apply_to_vector
from .sections import SLOT_OVERHANG, Tiling

_TILING_FIELDS, _VECTOR_FIELDS = len(Tiling._fields), len(Vectors._fields)
# The batches of vectors: the input, then the product or its gradient, then the input's gradient.
_X, _Y, _DY, _DX = 0, 1, 1, 2


def describe(tiling: Tiling, batches: Sequence[Layout], factors: Sequence[Layout]) -> np.ndarray:
    """The description of (batch, features) arrays and of factors. Sizes are those of one section."""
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


@inline
def _vectors(operands: _Operands, index: int, section: int, first: int, count: int) -> Vectors:
    """One section of ``count`` vectors from ``first`` on."""
    whole, sets = read_record(Vectors, operands.batches, index), operands.sets
    _, format, itemsize, _, features, vector_stride, feature_stride = whole
    feature = section // sets * features * sets + section % sets
    address = operands.batch_addresses[index] + first * vector_stride + feature * feature_stride
    return Vectors(address, format, itemsize, count, features, vector_stride, feature_stride * sets)


@inline
def _factor(operands: _Operands, index: int, section: int, real: Any) -> tuple[Any, Factor]:
    """One section of a factor: its first weight and its shape."""
    a, b, c, d, stride_i, stride_j, stride_k, stride_l = read_record(Factor, operands.factors, index)
    offset = section // operands.sets * a * stride_i + section % operands.sets * stride_l
    weights = pointer(operands.factor_addresses[index], real) + offset
    return weights, Factor(a, b, c, d, stride_i, stride_j, stride_k, stride_l * operands.sets)


@inline
def _load(tile: Any, pitch: int, slot_table: Any, array: Vectors, staging: Any, real: Any) -> Any:
    """Load a chain's input, and return the slots of its first factor's output."""
    load_tile(tile, pitch, pointer(slot_table, uint32), array, staging, real)
    return pointer(slot_table, uint32) + (array.features + SLOT_OVERHANG)


@inline
def _apply(target: Any, slots: Any, source: Any, pitch: int, length: int, step: Any, ahead: Any) -> Any:
    """Apply a factor, and return the slots of the next one's output."""
    weights, factor = step
    apply_factor(target, slots, source, pitch, length, weights, factor, ahead)
    return slots + factor.a * factor.b * factor.d


@kernel
def forward(
    description: Any, addresses: Any, slot_table: Any, real: Any, memory: Any, start: int, stop: int
) -> None:
    """Multiply tiles ``start`` to ``stop``, counted section by section. Batches: x, y."""
    tiling, operands = _open(description, addresses, 2)
    batch, columns, pitch = read_record(Vectors, operands.batches, _X).batch, tiling.columns, tiling.pitch
    tiles, size = (batch + columns - 1) // columns, tiling.rows * pitch
    staging, ahead = pointer(memory, real) + 2 * size, local(int64, CURSORS, CURSOR_FIELDS)
    clear(ahead, CURSORS * CURSOR_FIELDS)
    for item in range(start, stop):
        section, first = item // tiles, item % tiles * columns
        length = min(columns, batch - first)
        result = _vectors(operands, _Y, section, first, length)
        look_ahead(ahead, result, tiling.steps)
        if item + 1 < stop:
            upcoming = _vectors(operands, _X, (item + 1) // tiles, (item + 1) % tiles * columns, columns)
            look_ahead(ahead + CURSOR_FIELDS, upcoming, tiling.steps)

        source, target = pointer(memory, real), pointer(memory, real) + size
        slots = _load(
            source, pitch, slot_table, _vectors(operands, _X, section, first, length), staging, real
        )
        for index in range(tiling.factors):
            slots = _apply(
                target, slots, source, pitch, length, _factor(operands, index, section, real), ahead
            )
            source, target = target, source
        store_tile(result, source, pitch, staging, real)


@kernel
def forward_block_diagonal(
    x: int, x_pitch: int, y: int, y_pitch: int, w: Any, real: Any, start: int, stop: int
) -> None:
    """Multiply vectors ``start`` to ``stop`` by a factor with d = 1, given as (a, b / line, c, line)."""
    factor = Factor(w.shape[0], w.shape[1] * w.shape[3], w.shape[2], 1, 0, 0, 0, 0)
    source, target = pointer(x, real) + start * x_pitch, pointer(y, real) + start * y_pitch
    apply_block_diagonal(target, y_pitch, source, x_pitch, stop - start, pointer(w, real), factor)


@kernel
def forward_vectors(description: Any, addresses: Any, real: Any, memory: Any) -> None:
    """Multiply contiguous vectors one at a time, with no tile and as one section. Batches: x, y."""
    tiling, operands = _open(description, addresses, 2)
    for vector in range(read_record(Vectors, operands.batches, _X).batch):
        source = pointer(_vectors(operands, _X, 0, vector, 1).address, real)
        result = pointer(_vectors(operands, _Y, 0, vector, 1).address, real)
        for index in range(tiling.factors):
            target = (
                result if index == tiling.factors - 1 else pointer(memory, real) + index % 2 * tiling.rows
            )
            weights, factor = _factor(operands, index, 0, real)
            apply_to_vector(target, source, weights, factor)
            source = target


@kernel
def backward(
    description: Any,
    addresses: Any,
    slot_tables: Any,
    needed: Any,
    real: Any,
    stretch: int,
    sums_pitch: int,
    begin: int,
    memory: Any,
    start: int,
    stop: int,
) -> None:
    """Differentiate items ``start`` to ``stop``: each a section of a ``stretch`` of vectors, from ``begin``.

    Batches: x, dy, dx. Factors: the chain, its transposes, and the sums of dw, of which each stretch has its
    own, ``sums_pitch`` values apart. ``needed`` holds the first factor that the gradient must reach, and the
    last whose dw is wanted.
    """
    tiling, operands = _open(description, addresses, 3)
    count, columns, pitch, steps = tiling.factors, tiling.columns, tiling.pitch, 2 * tiling.steps
    batch, needs_dx = read_record(Vectors, operands.batches, _X).batch, operands.batch_addresses[_DX] != 0
    (lowest, highest), (slot_table, transposed_slot_table) = needed, slot_tables
    size, ahead = tiling.rows * pitch, local(int64, CURSORS, CURSOR_FIELDS)
    inputs, staging = pointer(memory, real) + 2 * size, pointer(memory, real) + (count + 2) * size
    clear(ahead, CURSORS * CURSOR_FIELDS)
    for item in range(start, stop):
        row, section = divmod(item, tiling.ranges * tiling.sets)
        end = min(begin + (row + 1) * stretch, batch)
        for first in range(begin + row * stretch, end, columns):
            length = min(columns, end - first)
            upcoming = min(columns, end - first - length)
            x, dy = (
                _vectors(operands, _X, section, first, length),
                _vectors(operands, _DY, section, first, length),
            )
            dx = _vectors(operands, _DX, section, first, length)
            look_ahead(ahead, _vectors(operands, _X, section, first + length, upcoming), steps)
            look_ahead(
                ahead + CURSOR_FIELDS, _vectors(operands, _DY, section, first + length, upcoming), steps
            )
            if needs_dx:
                look_ahead(ahead + 2 * CURSOR_FIELDS, dx, steps)

            # Recompute the factors' inputs: that costs less than a trip to main memory and back.
            slots = _load(inputs, pitch, slot_table, x, staging, real)
            for index in range(highest):
                source, step = inputs + index * size, _factor(operands, index, section, real)
                slots = _apply(source + size, slots, source, pitch, length, step, ahead)

            source, target = pointer(memory, real), pointer(memory, real) + size
            slots = _load(source, pitch, transposed_slot_table, dy, staging, real)
            for index in range(count - 1, lowest - 1, -1):
                if operands.factor_addresses[2 * count + index]:
                    sums, factor = _factor(operands, 2 * count + index, section, real)
                    sums, activations = sums + row * sums_pitch, inputs + index * size
                    add_weight_gradient(sums, source, activations, pitch, length, factor, staging, ahead)
                if index > lowest or needs_dx:
                    step = _factor(operands, count + index, section, real)
                    slots = _apply(target, slots, source, pitch, length, step, ahead)
                    source, target = target, source
            if needs_dx:
                store_tile(dx, source, pitch, staging, real)
