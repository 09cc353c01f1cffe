"""The small dense products of one factor, on tiles: a·d blocks of b×c weights each.

A factor reads a tile whose rows are ordered (i, l, k), so that each block's inputs are adjacent.
"""

from typing import Any, NamedTuple

from numba.core import cgutils, types

from ..jit import helper, inline
from ..lookahead import advance
from ..networks import columns_of
from ..processor import LINE_BYTES
from ..simd import (
    I64,
    Vector,
    as_vector,
    clear,
    emit_call,
    emit_load,
    lane_sum,
    multiply_add,
    prefetch,
    primitive,
    store,
)
from ..tiles import line_length

NARROW_BLOCK = 6
"""Up to this c, a block's row would leave most of a line empty, so its gradient is summed along the batch."""


class Factor(NamedTuple):
    """A pattern, and the strides of its weights in values."""

    a: int
    b: int
    c: int
    d: int
    stride_i: int
    stride_j: int
    stride_k: int
    stride_l: int


@primitive
def _sum_of_products(
    rows: Any, scalars: Any, row_stride: Any, step: Any, lines: Any, pitch: Any, depth: Any
) -> Any:
    """The micro-kernel. For each row: the sum over k < depth of scalars[row, k] × the line at lines[k].

    Six rows fill 12 of AVX2's 16 registers, and need 8 loads for 12 multiply-adds.
    """
    line = Vector(lines.dtype, LINE_BYTES * 8 // lines.dtype.bitwidth)
    result = types.UniTuple(line, rows.literal_value)

    def emit(
        context: Any,
        builder: Any,
        _: Any,
        left: Any,
        down: Any,
        along: Any,
        right: Any,
        apart: Any,
        count: Any,
    ) -> Any:
        sums = [
            cgutils.alloca_once_value(builder, context.get_value_type(line)(None))
            for _ in range(result.count)
        ]
        with cgutils.for_range(builder, count) as loop:
            values = emit_load(builder, builder.gep(right, [builder.mul(loop.index, apart)]), line.lanes)
            column = builder.gep(left, [builder.mul(loop.index, along)])
            for row, running in enumerate(sums):
                scalar = builder.load(builder.gep(column, [builder.mul(I64(row), down)]), align=1)
                operands = (
                    as_vector(context, builder, scalar, line.dtype, line),
                    values,
                    builder.load(running),
                )
                builder.store(emit_call(builder, "fmuladd", values.type, *operands), running)
        return context.make_tuple(builder, result, [builder.load(running) for running in sums])

    return result, emit


@primitive
def _load_line(address: Any) -> Any:
    line = Vector(address.dtype, LINE_BYTES * 8 // address.dtype.bitwidth)
    return line, lambda context, builder, at: emit_load(builder, at, line.lanes)


@inline
def _next_rows(remaining: int) -> int:
    """Fewer than four rows leave the multipliers idle, so 8 splits as 4 + 4."""
    return 6 if remaining >= 6 and remaining != 8 else 4 if remaining >= 4 else min(remaining, 2)


def _micro_kernel(finish: Any) -> Any:
    """The micro-kernel for a run-time count of rows, whose sums go to ``finish(target, spacing, sums)``."""

    @inline
    def products(
        rows: int,
        target: Any,
        spacing: Any,
        scalars: Any,
        down: int,
        step: int,
        lines: Any,
        pitch: int,
        depth: int,
    ) -> None:
        if rows == 6:
            finish(target, spacing, _sum_of_products(6, scalars, down, step, lines, pitch, depth))
        elif rows == 4:
            finish(target, spacing, _sum_of_products(4, scalars, down, step, lines, pitch, depth))
        elif rows == 2:
            finish(target, spacing, _sum_of_products(2, scalars, down, step, lines, pitch, depth))
        else:
            finish(target, spacing, _sum_of_products(1, scalars, down, step, lines, pitch, depth))

    return products


@_micro_kernel
@inline
def _scatter_products(target: Any, spacing: tuple[Any, int], sums: Any) -> None:
    slots, pitch = spacing
    for row in range(len(sums)):
        store(target + slots[row] * pitch, sums[row])


@_micro_kernel
@inline
def _store_products(target: Any, pitch: int, sums: Any) -> None:
    for row in range(len(sums)):
        store(target + row * pitch, sums[row])


@_micro_kernel
@inline
def _add_products(target: Any, pitch: int, sums: Any) -> None:
    for row in range(len(sums)):
        store(target + row * pitch, _load_line(target + row * pitch) + sums[row])


@inline
def _apply_butterflies(
    target: Any, slots: Any, source: Any, pitch: int, columns: int, w: Any, factor: Factor, ahead: Any
) -> None:
    """:func:`apply_factor` for 2×2 blocks, where the micro-kernel's loops would cost more than its sums."""
    down, along = factor.stride_j, factor.stride_k
    for i in range(factor.a):
        for l in range(factor.d):
            row, at = 2 * (i * factor.d + l), w + (i * factor.stride_i + l * factor.stride_l)
            w00, w01, w10, w11 = at[0], at[along], at[down], at[down + along]
            inputs, upper, lower = source + row * pitch, slots[row] * pitch, slots[row + 1] * pitch
            advance(ahead)
            for t in range(0, columns, line_length(source)):
                first, second = _load_line(inputs + t), _load_line(inputs + (pitch + t))
                store(target + (upper + t), multiply_add(second, w01, multiply_add(first, w00, 0)))
                store(target + (lower + t), multiply_add(second, w11, multiply_add(first, w10, 0)))


@helper
def apply_factor(
    target: Any, slots: Any, source: Any, pitch: int, columns: int, w: Any, factor: Factor, ahead: Any
) -> None:
    """Multiply a tile by a factor. Output (i, l, j) goes to the row that ``slots`` lists in that order.

    The prefetch cursors at ``ahead`` advance between calls of the micro-kernel.
    """
    _, b, c, d, _, down, along, _ = factor
    if b == 2 and c == 2:
        _apply_butterflies(target, slots, source, pitch, columns, w, factor, ahead)
        return
    for i in range(factor.a):
        for l in range(d):
            inputs, j = source + (i * d + l) * c * pitch, 0
            while j < b:
                rows, to = _next_rows(b - j), slots + ((i * d + l) * b + j)
                weights = w + (i * factor.stride_i + l * factor.stride_l + j * down)
                for t in range(0, columns, line_length(source)):
                    advance(ahead)
                    _scatter_products(
                        rows, target + t, (to, pitch), weights, down, along, inputs + t, pitch, c
                    )
                j += rows


@helper
def apply_block_diagonal(
    y: Any, y_pitch: int, x: Any, x_pitch: int, count: int, w: Any, factor: Factor
) -> None:
    """Multiply contiguous vectors by a factor with d = 1, with no tile: the lines run along the outputs.

    b is a whole number of lines, and ``w`` is ordered (i, line of j, k, j within the line).
    """
    _, b, c, _, _, _, _, _ = factor
    line, first = line_length(x), 0
    while first < count:
        rows = _next_rows(count - first)
        for i in range(factor.a):
            inputs = x + (first * x_pitch + i * c)
            for k in range(0, c, line):
                for row in range(rows, 2 * rows):
                    prefetch(inputs + (row * x_pitch + k))
            for j in range(i * b, (i + 1) * b, line):
                to, weights = y + (first * y_pitch + j), w + j * c
                for row in range(rows, 2 * rows):
                    prefetch(to + row * y_pitch)
                _store_products(rows, to, y_pitch, inputs, x_pitch, 1, weights, line, c)
        first += rows


@helper
def apply_to_vector(y: Any, x: Any, w: Any, factor: Factor) -> None:
    """Multiply one contiguous vector by contiguous weights. Lines run along l, or along k if d = 1.

    That axis is a whole number of lines.
    """
    a, b, c, d, _, _, _, _ = factor
    line = line_length(x)
    step = line if d == 1 else d
    for i in range(a):
        for row in range(i * b, (i + 1) * b):
            for l in range(0, d, line):
                weights, inputs = w + (row * c * d + l), x + (i * c * d + l)
                sums = _load_line(weights) * _load_line(inputs)
                for k in range(step, c * d, step):
                    sums = multiply_add(_load_line(weights + k), _load_line(inputs + k), sums)
                if d == 1:
                    y[row] = lane_sum(sums)
                else:
                    store(y + (row * d + l), sums)


@inline
def _add_dot_products(dw: Any, dy: Any, x: Any, pitch: int, columns: int, factor: Factor) -> None:
    for j in range(factor.b):
        for k in range(factor.c):
            left, right = dy + j * pitch, x + k * pitch
            sums = _load_line(left) * _load_line(right)
            for t in range(line_length(x), columns, line_length(x)):
                sums = multiply_add(_load_line(left + t), _load_line(right + t), sums)
            dw[j * factor.stride_j + k] += lane_sum(sums)


@inline
def _add_dot_products_in_fours(dw: Any, dy: Any, x: Any, pitch: int, columns: int, factor: Factor) -> None:
    """The same sums for an even b and c, two rows by two, which share their loads."""
    for j in range(0, factor.b, 2):
        for k in range(0, factor.c, 2):
            left, right, to = dy + j * pitch, x + k * pitch, dw + (j * factor.stride_j + k)
            dy0, dy1, x0, x1 = (
                _load_line(left),
                _load_line(left + pitch),
                _load_line(right),
                _load_line(right + pitch),
            )
            s00, s01, s10, s11 = dy0 * x0, dy0 * x1, dy1 * x0, dy1 * x1
            for t in range(line_length(x), columns, line_length(x)):
                dy0, dy1 = _load_line(left + t), _load_line(left + (pitch + t))
                x0, x1 = _load_line(right + t), _load_line(right + (pitch + t))
                s00, s01 = multiply_add(dy0, x0, s00), multiply_add(dy0, x1, s01)
                s10, s11 = multiply_add(dy1, x0, s10), multiply_add(dy1, x1, s11)
            to[0] += lane_sum(s00)
            to[1] += lane_sum(s01)
            to[factor.stride_j] += lane_sum(s10)
            to[factor.stride_j + 1] += lane_sum(s11)


@inline
def _add_outer_products(
    dw: Any, dy: Any, x: Any, pitch: int, columns: int, factor: Factor, turned: Any, ahead: Any
) -> None:
    line, down = line_length(x), factor.stride_j
    for k in range(0, factor.c, line):
        # Turn a line's worth of inputs, so that the sum over the batch runs down the micro-kernel's depth.
        for t in range(0, columns, 8):
            for part in range(0, line, 8):
                square = columns_of(x + ((k + part) * pitch + t), pitch)
                for row in range(8):
                    store(turned + ((t + row) * line + part), square[row])
        j = 0
        while j < factor.b:
            rows, to, scalars = _next_rows(factor.b - j), dw + (j * down + k), dy + j * pitch
            advance(ahead)
            _add_products(rows, to, down, scalars, pitch, 1, turned, line, columns)
            j += rows


@helper
def add_weight_gradient(
    dw: Any, dy: Any, x: Any, pitch: int, columns: int, factor: Factor, turned: Any, ahead: Any
) -> None:
    """Add a tile's share to ``dw``, whose rows are padded to whole lines unless the block is narrow.

    The rows of ``dy`` are ordered (i, l, j). ``turned`` has room for a line for each column.
    """
    # The last block's padding is read from the tile's spare rows, where stale bits could be slow subnormals.
    clear(x + factor.a * factor.c * factor.d * pitch, line_length(x) * pitch)
    for i in range(factor.a):
        for l in range(factor.d):
            block = i * factor.d + l
            sums = dw + (i * factor.stride_i + l * factor.stride_l)
            outputs, inputs = dy + block * factor.b * pitch, x + block * factor.c * pitch
            if factor.c <= NARROW_BLOCK and (factor.b | factor.c) % 2 == 0:
                _add_dot_products_in_fours(sums, outputs, inputs, pitch, columns, factor)
            elif factor.c <= NARROW_BLOCK:
                _add_dot_products(sums, outputs, inputs, pitch, columns, factor)
            else:
                _add_outer_products(sums, outputs, inputs, pitch, columns, factor, turned, ahead)
