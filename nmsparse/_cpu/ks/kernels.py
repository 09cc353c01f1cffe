"""Kronecker-sparse chains: a tile of the batch runs through every factor while it is in cache.

A kernel gets its arguments as one row of integers: the plan, then each batch of vectors, then each factor.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int64, uint32

from ..formats import format_of
from ..jit import inline, kernel
from ..simd import clear, local, pointer
from .factors import Factor, add_weight_gradient, apply_block_diagonal, apply_factor, apply_to_vector
from .lookahead import CURSOR_FIELDS, CURSORS
from .sections import SLOT_OVERHANG, Plan
from .tiles import Vectors, load_tile, look_ahead, store_tile

_PLAN_FIELDS, _VECTOR_FIELDS, _FACTOR_FIELDS = 7, 6, 11


def pack_arguments(
    plan: Plan, arrays: Sequence[np.ndarray | None], weights: Sequence[np.ndarray | None]
) -> np.ndarray:
    """Describe (batch, features) arrays and factors to a kernel; a missing one has address 0."""
    assert arrays[0] is not None
    fields = [len(arrays[0]), plan.sets, plan.columns, plan.pitch, plan.rows, len(plan.patterns), plan.steps]
    for array in arrays:
        if array is None:
            fields += [0] * _VECTOR_FIELDS
        else:
            features = array.shape[1] // (plan.ranges * plan.sets)
            fields += array.ctypes.data, format_of(array.dtype), array.itemsize, features, *array.strides
    for w in weights:
        if w is None:
            fields += [0] * _FACTOR_FIELDS
        else:
            (a, b, c, d), (i, j, k, l) = w.shape, [stride // w.itemsize for stride in w.strides]
            a, d = a // plan.ranges, d // plan.sets
            fields += w.ctypes.data, a * i, l, a, b, c, d, i, j, k, l * plan.sets
    return np.array(fields, np.int64)


@inline
def _vectors(at: Any, section: int, sets: int, first: int, count: int) -> Vectors:
    """One section of ``count`` vectors from ``first`` on."""
    features, vector_stride, feature_stride = at[3], at[4], at[5]
    offset = first * vector_stride + (section // sets * features * sets + section % sets) * feature_stride
    return Vectors(at[0] + offset, at[1], at[2], count, features, vector_stride, feature_stride * sets)


@inline
def _factor(table: Any, index: int, section: int, sets: int, real: Any) -> tuple[Any, Factor]:
    """One section of a factor: its first weight and its shape."""
    at = table + index * _FACTOR_FIELDS
    weights = pointer(at[0], real) + (section // sets * at[1] + section % sets * at[2])
    return weights, Factor(at[3], at[4], at[5], at[6], at[7], at[8], at[9], at[10])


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
def forward(fields: Any, slot_table: Any, real: Any, memory: Any, start: int, stop: int) -> None:
    """Multiply tiles ``start`` to ``stop``, counted section by section. Arrays: x, y."""
    at, ahead = pointer(fields, int64), local(int64, CURSORS, CURSOR_FIELDS)
    batch, sets, columns, pitch, rows, count, steps = at[0], at[1], at[2], at[3], at[4], at[5], at[6]
    x = at + _PLAN_FIELDS
    y, factors = x + _VECTOR_FIELDS, x + 2 * _VECTOR_FIELDS
    tiles, staging = (batch + columns - 1) // columns, pointer(memory, real) + 2 * rows * pitch
    clear(ahead, CURSORS * CURSOR_FIELDS)
    for item in range(start, stop):
        section, first = item // tiles, item % tiles * columns
        length = min(columns, batch - first)
        result = _vectors(y, section, sets, first, length)
        look_ahead(ahead, result, steps)
        if item + 1 < stop:
            upcoming = _vectors(x, (item + 1) // tiles, sets, (item + 1) % tiles * columns, columns)
            look_ahead(ahead + CURSOR_FIELDS, upcoming, steps)

        source, target = pointer(memory, real), pointer(memory, real) + rows * pitch
        slots = _load(source, pitch, slot_table, _vectors(x, section, sets, first, length), staging, real)
        for index in range(count):
            slots = _apply(
                target, slots, source, pitch, length, _factor(factors, index, section, sets, real), ahead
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
def forward_vectors(fields: Any, real: Any, memory: Any) -> None:
    """Multiply contiguous vectors one at a time, with no tile, for a plan of one section. Arrays: x, y."""
    at = pointer(fields, int64)
    batch, rows, count, x = at[0], at[4], at[5], at + _PLAN_FIELDS
    y, factors = x + _VECTOR_FIELDS, x + 2 * _VECTOR_FIELDS
    for vector in range(batch):
        source, result = pointer(_vectors(x, 0, 1, vector, 1).address, real), _vectors(y, 0, 1, vector, 1)
        for index in range(count):
            target = (
                pointer(result.address, real)
                if index == count - 1
                else pointer(memory, real) + index % 2 * rows
            )
            weights, factor = _factor(factors, index, 0, 1, real)
            apply_to_vector(target, source, weights, factor)
            source = target


@kernel
def backward(
    fields: Any,
    slot_tables: Any,
    needed: Any,
    real: Any,
    memory: Any,
    section: int,
    start: int,
    stop: int,
    partial: int,
) -> None:
    """Differentiate a section of vectors ``start`` to ``stop``, adding to the dw sums at ``partial``.

    Arrays: x, dy, dx. Factors: the chain, its transposes, and the sums. ``needed`` holds the first factor
    that the gradient must reach, and the last whose dw is wanted.
    """
    at, ahead = pointer(fields, int64), local(int64, CURSORS, CURSOR_FIELDS)
    sets, columns, pitch, rows, count, steps = at[1], at[2], at[3], at[4], at[5], 2 * at[6]
    x = at + _PLAN_FIELDS
    dy, dx, factors = x + _VECTOR_FIELDS, x + 2 * _VECTOR_FIELDS, x + 3 * _VECTOR_FIELDS
    transposes, gradients = factors + count * _FACTOR_FIELDS, factors + 2 * count * _FACTOR_FIELDS
    size = rows * pitch
    inputs, staging = pointer(memory, real) + 2 * size, pointer(memory, real) + (count + 2) * size
    for first in range(start, stop, columns):
        length = min(columns, stop - first)
        upcoming = min(columns, stop - first - length)
        look_ahead(ahead, _vectors(x, section, sets, first + length, upcoming), steps)
        look_ahead(ahead + CURSOR_FIELDS, _vectors(dy, section, sets, first + length, upcoming), steps)
        look_ahead(ahead + 2 * CURSOR_FIELDS, _vectors(dx, section, sets, first, length), steps)

        # Recompute the factors' inputs: that costs less than a trip to main memory and back.
        slots = _load(inputs, pitch, slot_tables[0], _vectors(x, section, sets, first, length), staging, real)
        for index in range(needed[1]):
            step = _factor(factors, index, section, sets, real)
            slots = _apply(
                inputs + (index + 1) * size, slots, inputs + index * size, pitch, length, step, ahead
            )

        source, target = pointer(memory, real), pointer(memory, real) + size
        slots = _load(
            source, pitch, slot_tables[1], _vectors(dy, section, sets, first, length), staging, real
        )
        for index in range(count - 1, needed[0] - 1, -1):
            sums, factor = _factor(gradients, index, section, sets, real)
            if factor.a:
                add_weight_gradient(
                    sums + partial, source, inputs + index * size, pitch, length, factor, staging, ahead
                )
            if index > needed[0] or dx[0]:
                step = _factor(transposes, index, section, sets, real)
                slots = _apply(target, slots, source, pitch, length, step, ahead)
                source, target = target, source
        if dx[0]:
            store_tile(_vectors(dx, section, sets, first, length), source, pitch, staging, real)
