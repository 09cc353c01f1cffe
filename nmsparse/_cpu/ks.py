"""Kronecker-sparse chains: a tile of the batch runs through every factor while it is in cache."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int64, uint32

from .formats import format_of
from .jit import inline, kernel
from .ks_blocks import LINE_BYTES, NARROW_BLOCK, Factor, add_weight_gradient, apply_factor
from .ks_plan import Plan, make_plan, transposed_slots
from .ks_tiles import Vectors, load_tile, store_tile
from .simd import pointer
from .threads import run_in_parts, scratch, thread_count

# dw is summed over at most this many stretches of the batch, which are then added in order.
MAX_STRETCHES, MIN_STRETCH = 32, 256
MAX_PARTIAL_BYTES = 64 << 20
_FACTOR_FIELDS = 11
_ABSENT = (0,) * _FACTOR_FIELDS


@inline
def _vectors(fields: Any, section: int, sets: int, first: int, count: int) -> Vectors:
    address, format, itemsize, features, vector_stride, feature_stride = (
        fields[0],
        fields[1],
        fields[2],
        fields[3],
        fields[4],
        fields[5],
    )
    address += first * vector_stride + (section // sets * features * sets + section % sets) * feature_stride
    return Vectors(address, format, itemsize, count, features, vector_stride, feature_stride * sets)


@inline
def _factor(table: Any, index: int, section: int, sets: int, real: Any) -> tuple[Any, Factor]:
    at = table + index * _FACTOR_FIELDS
    weights = pointer(at[0], real) + (section // sets * at[1] + section % sets * at[2])
    return weights, Factor(at[3], at[4], at[5], at[6], at[7], at[8], at[9], at[10])


@kernel
def _forward(fields: Any, slot_table: Any, real: Any, memory: Any, start: int, stop: int) -> None:
    at = pointer(fields, int64)
    batch, sets, columns, pitch, rows, count = at[0], at[1], at[2], at[3], at[4], at[5]
    x, y, factors = at + 6, at + 12, at + 18
    tiles, staging = (batch + columns - 1) // columns, pointer(memory, real) + 2 * rows * pitch
    for item in range(start, stop):
        section, first = item // tiles, item % tiles * columns
        length = min(columns, batch - first)
        source, target = pointer(memory, real), pointer(memory, real) + rows * pitch
        slots = pointer(slot_table, uint32)
        load_tile(source, pitch, slots, _vectors(x, section, sets, first, length), staging, real)
        slots = slots + (x[3] + 8)
        for index in range(count):
            weights, factor = _factor(factors, index, section, sets, real)
            apply_factor(target, slots, source, pitch, length, weights, factor)
            source, target, slots = target, source, slots + factor.a * factor.b * factor.d
        store_tile(_vectors(y, section, sets, first, length), source, pitch, staging, real)


@kernel
def _backward(
    fields: Any,
    slot_table: Any,
    back_table: Any,
    real: Any,
    memory: Any,
    section: int,
    start: int,
    stop: int,
    partial: int,
) -> None:
    """One section of the vectors from ``start`` to ``stop``; ``partial`` is the offset of their dw sums."""
    at = pointer(fields, int64)
    sets, columns, pitch, rows, count = at[1], at[2], at[3], at[4], at[5]
    x, dy, dx, lowest, highest = at + 6, at + 12, at + 18, at[24], at[25]
    factors = at + 26
    transposes, gradients = factors + count * _FACTOR_FIELDS, factors + 2 * count * _FACTOR_FIELDS
    size = rows * pitch
    inputs = pointer(memory, real) + 2 * size
    staging = inputs + count * size
    for first in range(start, stop, columns):
        length = min(columns, stop - first)

        # Recompute each factor's input, up to the last one whose dw is needed.
        slots = pointer(slot_table, uint32)
        load_tile(inputs, pitch, slots, _vectors(x, section, sets, first, length), staging, real)
        slots = slots + (x[3] + 8)
        for index in range(highest):
            weights, factor = _factor(factors, index, section, sets, real)
            apply_factor(
                inputs + (index + 1) * size, slots, inputs + index * size, pitch, length, weights, factor
            )
            slots = slots + (factor.a * factor.b * factor.d)

        source, target = pointer(memory, real), pointer(memory, real) + size
        slots = pointer(back_table, uint32)
        load_tile(source, pitch, slots, _vectors(dy, section, sets, first, length), staging, real)
        slots = slots + (dy[3] + 8)
        for index in range(count - 1, lowest - 1, -1):
            sums, factor = _factor(gradients, index, section, sets, real)
            if factor.a:
                add_weight_gradient(
                    sums + partial, source, inputs + index * size, pitch, length, factor, staging
                )
            if index > lowest or dx[0]:
                weights, factor = _factor(transposes, index, section, sets, real)
                apply_factor(target, slots, source, pitch, length, weights, factor)
                source, target, slots = target, source, slots + factor.a * factor.b * factor.d
        if dx[0]:
            store_tile(_vectors(dx, section, sets, first, length), source, pitch, staging, real)


def ks_matmul(x: np.ndarray, factors: Sequence[np.ndarray], y: np.ndarray, batch_last: bool) -> None:
    """Write the product of the chain, leftmost factor first, with the vectors of ``x``."""
    x, y = (x.T, y.T) if batch_last else (x, y)
    plan, real = _plan(x, factors, tiles=2)
    weights = [_readable(w, real, len(x)) for w in reversed(factors)]
    fields = np.array(_header(plan, len(x), x, y) + _factor_fields(plan, weights), np.int64)
    size = _scratch_bytes(plan, 2, real)

    def run(start: int, stop: int) -> None:
        _forward(fields, plan.slots, real, scratch(size), start, stop)

    run_in_parts(run, plan.ranges * plan.sets * -(-len(x) // plan.columns), _cycles(len(x), factors))


def ks_matmul_grad(
    x: np.ndarray,
    factors: Sequence[np.ndarray],
    dy: np.ndarray,
    dx: np.ndarray | None,
    dws: Sequence[np.ndarray | None],
    batch_last: bool,
) -> None:
    """Write the gradients that are not None, from one read of ``x`` and ``dy``."""
    if all(dw is None for dw in dws):
        assert dx is not None
        ks_matmul(dy, [w.swapaxes(1, 2) for w in reversed(factors)], dx, batch_last)
        return
    if batch_last:
        x, dy, dx = x.T, dy.T, None if dx is None else dx.T
    batch, tiles, dws = len(x), len(factors) + 2, dws[::-1]
    plan, real = _plan(x, factors, tiles)
    sections = plan.ranges * plan.sets
    needed = [index for index, dw in enumerate(dws) if dw is not None]
    lowest, highest = needed[0] if dx is None else 0, needed[-1]
    weights = [_readable(w, real, batch) if i < highest else None for i, w in enumerate(reversed(factors))]
    transposes = [_readable(w.swapaxes(1, 2), real, batch) for w in reversed(factors)]

    stretches = max(1, min(batch // MIN_STRETCH, MAX_STRETCHES // sections))
    stretch = -(-batch // (stretches * plan.columns)) * plan.columns
    sums, views = _partial_sums(dws, real, min(stretches, thread_count()))
    fields = (
        _header(plan, batch, x, dy, dx)
        + [lowest, highest]
        + _factor_fields(plan, [*weights, *transposes, *views])
    )
    arguments = np.array(fields, np.int64), plan.slots, transposed_slots(plan.patterns), real
    size, at_once = _scratch_bytes(plan, tiles, real), len(sums) - 1

    def run(first: int, start: int, stop: int) -> None:
        for row, section in (divmod(item, sections) for item in range(start, stop)):
            begin = first + row * stretch
            _backward(
                *arguments,
                scratch(size),
                section,
                begin,
                min(begin + stretch, batch),
                (row + 1) * sums.shape[1],
            )

    for first in range(0, batch, stretch * at_once):
        vectors = min(stretch * at_once, batch - first)
        rows = -(-vectors // stretch)
        run_in_parts(functools.partial(run, first), rows * sections, 3 * _cycles(vectors, factors))
        for partial in sums[1 : rows + 1]:
            sums[0] += partial
            partial[:] = 0
    for dw, view in zip(dws, views, strict=True):
        if dw is not None:
            dw[...] = view


def _plan(x: np.ndarray, factors: Sequence[np.ndarray], tiles: int) -> tuple[Plan, np.dtype]:
    real = np.dtype(np.float64 if x.itemsize == 8 else np.float32)
    batch_last = len(x) >= LINE_BYTES and abs(x.strides[0]) < abs(x.strides[1])
    return make_plan(tuple([w.shape for w in reversed(factors)]), real.itemsize, batch_last, tiles), real


def _cycles(batch: int, factors: Sequence[np.ndarray]) -> float:
    return max(batch, 16) * sum(w.size * (1 / 16 + 1 / w.shape[2]) for w in factors)


def _scratch_bytes(plan: Plan, tiles: int, real: np.dtype) -> int:
    staging = 8 * (plan.rows + 32) * real.itemsize + plan.columns * LINE_BYTES
    return tiles * plan.rows * plan.pitch * real.itemsize + staging


def _readable(w: np.ndarray, real: np.dtype, batch: int) -> np.ndarray:
    """The weights in the type of the sums; with contiguous blocks, if the batch repays the copy."""
    if w.dtype == real and w.flags.aligned and batch <= 64:
        return w
    return np.require(w.transpose(0, 3, 1, 2), real, "CA").transpose(0, 2, 3, 1)


def _partial_sums(
    dws: Sequence[np.ndarray | None], real: np.dtype, wanted: int
) -> tuple[np.ndarray, list[Any]]:
    """Zeroed rows for the total and for each stretch in flight, and each dw's view of the total."""
    line = LINE_BYTES // real.itemsize
    patterns = [(0, 0, 0, 0) if dw is None else dw.shape for dw in dws]
    shapes = [(a, d, b, c if c <= NARROW_BLOCK else -(-c // line) * line) for a, b, c, d in patterns]
    starts = [0, *itertools.accumulate(-(-math.prod(shape) // line) * line for shape in shapes)]
    rows = 1 + max(1, min(wanted, MAX_PARTIAL_BYTES // (starts[-1] * real.itemsize)))
    memory = np.zeros(rows * starts[-1] + line, real)
    sums = memory[-memory.ctypes.data % LINE_BYTES // real.itemsize :][: rows * starts[-1]].reshape(rows, -1)
    blocks = [
        sums[0, start:][: math.prod(shape)].reshape(shape)
        for start, shape in zip(starts, shapes, strict=False)
    ]
    return sums, [
        None if dw is None else block[..., : dw.shape[2]].transpose(0, 2, 3, 1)
        for dw, block in zip(dws, blocks, strict=True)
    ]


def _header(plan: Plan, batch: int, *arrays: np.ndarray | None) -> list[int]:
    fields = [batch, plan.sets, plan.columns, plan.pitch, plan.rows, len(plan.patterns)]
    for array in arrays:
        if array is None:
            fields += [0] * 6
        else:
            features = array.shape[1] // (plan.ranges * plan.sets)
            fields += [array.ctypes.data, format_of(array.dtype), array.itemsize, features, *array.strides]
    return fields


def _factor_fields(plan: Plan, weights: Sequence[np.ndarray | None]) -> list[int]:
    """For each: its address, the steps to the next range and set, and a section's :class:`Factor`."""
    fields: list[int] = []
    for w in weights:
        if w is None:
            fields += _ABSENT
        else:
            (a, b, c, d), (i, j, k, l) = w.shape, (stride // w.itemsize for stride in w.strides)
            a, d = a // plan.ranges, d // plan.sets
            fields += w.ctypes.data, a * i, l, a, b, c, d, i, j, k, l * plan.sets
    return fields
