"""The small dense products of one factor, on tiles: a·d blocks of b×c weights each.

A factor reads a tile whose rows are ordered (i, l, k), so that each block's inputs are adjacent.
"""

from typing import Any, NamedTuple

from numba import uint8

from ..runtime.gemm import PANEL_BYTES, PANEL_LINES, panels_for
from ..runtime.jit import helper, inline, noinline
from ..runtime.networks import columns_of
from ..runtime.prefetching import next_prefetch
from ..runtime.processor import LINE_BYTES
from ..runtime.records import call_routine
from ..runtime.simd import (
    Vector,
    clear,
    emit_load,
    itemsize,
    lane_sum,
    multiply_add,
    pointer,
    prefetch,
    primitive,
    store,
)
from ..runtime.tiles import line_length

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


class Tile(NamedTuple):
    """Rows of vectors' entries, ``pitch`` values apart."""

    start: Any
    pitch: int


class GemmHandle(NamedTuple):
    """The address of the dense product for groups of one value, and its prefetch queue."""

    routine: int
    ahead: Any


@primitive
def _load_line(address: Any) -> Any:
    line = Vector(address.dtype, LINE_BYTES * 8 // address.dtype.bitwidth)
    return line, lambda context, builder, at: emit_load(builder, at, line.lanes)


@inline
def _apply_butterflies(
    target: Tile, slots: Any, source: Tile, columns: int, w: Any, factor: Factor, ahead: Any
) -> None:
    """:func:`apply_factor` for 2×2 blocks, where the micro-kernel's loops would cost more than its sums."""
    down, along, line = factor.stride_j, factor.stride_k, line_length(w)
    for i in range(factor.a):
        for l in range(factor.d):
            row, at = 2 * (i * factor.d + l), w + (i * factor.stride_i + l * factor.stride_l)
            w00, w01, w10, w11 = at[0], at[along], at[down], at[down + along]
            inputs = source.start + row * source.pitch
            upper = target.start + slots[row] * target.pitch
            lower = target.start + slots[row + 1] * target.pitch
            upcoming, pace = next_prefetch(ahead, (columns + line - 1) // line)
            for t in range(0, columns, line):
                prefetch(pointer(upcoming, uint8))
                upcoming += pace
                first, second = _load_line(inputs + t), _load_line(inputs + (source.pitch + t))
                store(upper + t, multiply_add(second, w01, multiply_add(first, w00, 0)))
                store(lower + t, multiply_add(second, w11, multiply_add(first, w10, 0)))


@noinline
def apply_factor(
    target: Tile, slots: Any, source: Tile, columns: int, w: Any, factor: Factor, gemm: GemmHandle
) -> None:
    """Multiply a tile by a factor. Output (i, l, j) goes to the row that ``slots`` lists in that order."""
    _, b, c, d, _, down, along, _ = factor
    if b == 2 and c == 2:
        _apply_butterflies(target, slots, source, columns, w, factor, gemm.ahead)
        return
    size, panels = itemsize(w), panels_for((columns + line_length(w) - 1) // line_length(w))
    for i in range(factor.a):
        for l in range(d):
            left = w + (i * factor.stride_i + l * factor.stride_l), 0, down * size, along * size
            right = source.start + (i * d + l) * c * source.pitch, PANEL_BYTES, source.pitch * size
            to = target.start, PANEL_BYTES, target.pitch * size, LINE_BYTES, slots + (i * d + l) * b
            call_routine(gemm.routine, ((b, c), panels, left, right, to, (0, gemm.ahead)))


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
            dy0, dy1 = _load_line(left), _load_line(left + pitch)
            x0, x1 = _load_line(right), _load_line(right + pitch)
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
    dw: Any, dy: Any, x: Any, pitch: int, columns: int, factor: Factor, turned: Any, gemm: GemmHandle
) -> None:
    line, size = line_length(x), itemsize(x)
    for k in range(0, factor.c, PANEL_LINES * line):
        # Turn a panel's worth of inputs, so that the sum over the batch runs down the micro-kernel's depth.
        lines = min((factor.c - k + line - 1) // line, PANEL_LINES)
        for t in range(0, columns, 8):
            for part in range(0, lines * line, 8):
                square = columns_of(x + ((k + part) * pitch + t), pitch)
                for row in range(8):
                    store(turned + ((t + row) * lines * line + part), square[row])
        left, right = (dy, 0, pitch * size, size), (turned, 0, lines * LINE_BYTES)
        to = dw + k, 0, factor.stride_j * size, LINE_BYTES, 0
        call_routine(gemm.routine, ((factor.b, columns), (1, lines, lines), left, right, to, (1, gemm.ahead)))


@noinline
def add_weight_gradient(
    dw: Any, dy: Any, x: Any, pitch: int, columns: int, factor: Factor, turned: Any, gemm: GemmHandle
) -> None:
    """Add a tile's share to ``dw``, whose rows are padded to whole lines unless the block is narrow.

    The rows of ``dy`` are ordered (i, l, j). ``turned`` has room for a panel's lines for each column.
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
                _add_outer_products(sums, outputs, inputs, pitch, columns, factor, turned, gemm)
