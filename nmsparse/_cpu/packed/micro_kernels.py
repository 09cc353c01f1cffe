"""A block of W, expanded in the second-level cache, and the two micro-kernels that multiply by it.

Wᵀ differs from W only in the block's strides and in transposing its bits, so both share the micro-kernels.
"""

import math
from typing import Any, NamedTuple

from numba import int64, uint8, uint16

from ..runtime.jit import helper, inline, noinline
from ..runtime.processor import HAS_AVX512, LINE_BYTES
from ..runtime.simd import (
    Static,
    bits,
    clear,
    count_bits,
    load,
    local,
    lowest_bit,
    multiply_add,
    pointer,
    prefetch,
    prefetch_near,
    size,
    store,
    unroll,
)
from ..runtime.tiles import line_length
from .batch_tiles import TILE_REGISTERS, Panel, prefetch_panel, with_constant_width
from .registers import (
    MOST_LANES,
    STEP,
    add_lowest_feature,
    copy_registers,
    expand,
    lanes_of,
    load_registers,
    steps_in,
    zero_registers,
)
from .rows import Span, Stored, open_row, prefetch_bits, slots_of

DENSE_OUTPUTS = 6
"""The dense micro-kernel's sums for so many outputs fill three quarters of the registers."""

_WIDEST = 4 if HAS_AVX512 else 2
_WIDE, _NARROW, _DENSE_SUMS = Static(_WIDEST), Static(2), DENSE_OUTPUTS * _WIDEST
_ROWS_AHEAD, _OUTPUTS_AHEAD = 12, 2


class Block(NamedTuple):
    """Rows of weights and rows of bits, each a pitch apart, and room to stage one row."""

    weights: Any
    pitch: int
    words: Any
    words_pitch: int
    staging: int


class WeightPanel(NamedTuple):
    """The part of a block that meets one panel: ``outputs`` × ``depth`` weights, and each output's bits."""

    outputs: int
    depth: int
    weights: Any
    output_stride: int
    input_stride: int
    masks: Any


@inline
def fill_block(block: Block, w: Stored, top: int, height: int, span: Span, format: int, real: Any) -> None:
    """Expand a span of ``height`` rows."""
    lanes, length = lanes_of(real), span.whole_groups * w.n * w.itemsize
    for r in range(height):
        ahead = slots_of(w, top + r + _ROWS_AHEAD, span)
        for line in range(ahead & -LINE_BYTES, ahead + length, LINE_BYTES):
            prefetch(pointer(line, uint8))
        prefetch_bits(w, top + r + _ROWS_AHEAD, span)
        words, target = block.words + r * block.words_pitch, block.weights + r * block.pitch
        at = open_row(words, block.staging, w, top + r, span)
        for step in range(steps_in(span.width, real)):
            weights, at = expand(at, words, step, format, real)
            for k in range(STEP):
                store(target + (step * STEP + k) * lanes, weights[k])


@helper
def transpose_masks(masks: Any, words: Any, pitch: int, columns: int, first: int, depth: int) -> None:
    """Like ``cut_masks``, for columns of bits in the ``depth`` rows from ``first``; 16 columns at a time."""
    strip = local(uint16, 1, 64)
    clear(strip, 64)
    for left in range(0, columns, 16):
        for k in range(depth):
            strip[k] = pointer(words + (first + k) * pitch, uint16)[left >> 4]
        for column in range(16):
            masks[left + column] = bits(load(strip, 64) << (15 - column) >= 0x8000)


def narrowest_skipping_tile(n: int, m: int) -> int:
    """From how many registers on the sparse micro-kernel is the faster one.

    A kept weight costs some instructions more than its registers, and a dense entry a multiple of them.
    """
    more, multiple = (7, 1.25) if HAS_AVX512 else (5, 1.45)
    return math.ceil(more * n / (multiple * m - n))


@noinline
def add_product(sums: Any, w_panel: WeightPanel, panel: Panel, width: int, skips: bool, real: Any) -> None:
    """To each output's row of ``width`` sums, add its weights times the panel's features."""
    if skips:
        with_constant_width(_add_kept, (sums, w_panel, panel), width, real)
    elif _WIDEST > 2 and width % (_WIDEST * lanes_of(real)) == 0:
        _add_all(sums, w_panel, panel, width, _WIDE, real)
    else:
        _add_all(sums, w_panel, panel, width, _NARROW, real)


@inline
def _add_kept(sums: Any, w_panel: WeightPanel, panel: Panel, registers: Any, real: Any) -> None:
    """The sparse micro-kernel: one output at a time walks its set bits."""
    target, row, upcoming = sums, w_panel.weights, _upcoming_weights(w_panel)
    length = size(registers) * lanes_of(real)
    total, other = local(real, TILE_REGISTERS, MOST_LANES), local(real, 4, MOST_LANES)
    for output in range(w_panel.outputs):
        prefetch_panel(panel, output)
        _fetch_weights(row, output, upcoming)
        for k in range(0, length, line_length(sums)):
            prefetch_near(target + (_OUTPUTS_AHEAD * length + k))
        left = w_panel.masks[output]
        copy_registers(total, target, registers)
        if size(registers) <= 4:
            # So few sums would each wait for their last addition, so every other weight has its own.
            store(other, zero_registers(real, registers))
            for _ in range(count_bits(left) >> 1):
                left = _add_lowest(total, left, row, w_panel, panel, registers)
                left = _add_lowest(other, left, row, w_panel, panel, registers)
            store(total, load_registers(total, registers) + load_registers(other, registers))
        while left:
            left = _add_lowest(total, left, row, w_panel, panel, registers)
        copy_registers(target, total, registers)
        target, row = target + length, row + w_panel.output_stride


@inline
def _upcoming_weights(w_panel: WeightPanel) -> tuple[int, int, int, int]:
    """For :func:`_fetch_weights`. For Wᵀ, a line serves several outputs, so each fetches a share."""
    line = line_length(w_panel.weights)
    if w_panel.output_stride == 1:
        return line, line - 1, w_panel.input_stride, line * w_panel.input_stride
    return _OUTPUTS_AHEAD * w_panel.output_stride, int64(0), int64(0), line


@inline
def _fetch_weights(row: Any, output: int, upcoming: tuple[int, int, int, int]) -> None:
    """Bring weights that a later output needs into the first-level cache."""
    first, sharing, share_step, step = upcoming
    for k in range(3):
        prefetch_near(row + (first + (output & sharing) * share_step + k * step))


@inline
def _add_lowest(total: Any, left: int, row: Any, w_panel: WeightPanel, panel: Panel, registers: Any) -> Any:
    add_lowest_feature(total, panel.features, left, row[lowest_bit(left) * w_panel.input_stride], registers)
    return left & (left - 1)


@inline
def _add_all(sums: Any, w_panel: WeightPanel, panel: Panel, width: int, registers: Any, real: Any) -> None:
    """The dense micro-kernel. It runs on into spare rows of the sums and the block."""
    totals, length = local(real, _DENSE_SUMS, MOST_LANES), size(registers) * lanes_of(real)
    for top in range(0, w_panel.outputs, DENSE_OUTPUTS):
        for r in range(DENSE_OUTPUTS):
            prefetch_panel(panel, top + r)
        later_sums = sums + (top + DENSE_OUTPUTS) * width
        for column in range(0, width, length):
            target, weights = sums + (top * width + column), w_panel.weights + top * w_panel.output_stride
            unroll(DENSE_OUTPUTS, _copy_row, (totals, length, target, width, registers))
            for k in range(w_panel.depth):
                terms = load_registers(panel.features + (k * width + column), registers)
                unroll(
                    DENSE_OUTPUTS,
                    _add_term,
                    (totals, length, terms, weights, w_panel.output_stride, registers),
                )
                prefetch_near(later_sums)
                prefetch_near(weights + _OUTPUTS_AHEAD * DENSE_OUTPUTS * w_panel.output_stride)
                weights, later_sums = weights + w_panel.input_stride, later_sums + line_length(sums)
            unroll(DENSE_OUTPUTS, _copy_row, (target, width, totals, length, registers))


@inline
def _copy_row(r: int, target: Any, target_pitch: int, source: Any, source_pitch: int, registers: Any) -> None:
    store(target + r * target_pitch, load_registers(source + r * source_pitch, registers))


@inline
def _add_term(r: int, totals: Any, pitch: int, terms: Any, weights: Any, stride: int, registers: Any) -> None:
    total = totals + r * pitch
    store(total, multiply_add(terms, weights[r * stride], load_registers(total, registers)))
