"""The bfloat16 product by ``vdpbf16ps``, which multiplies pairs at twice the rate of float32.

That is faster than skipping half of the weights. So a block of W is expanded, still in bfloat16, into the
panels of a dense GEMM, whose lanes run along the outputs. x is read where it lies. A *pair* is the values
for two consecutive inputs, and is moved as one float32.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int64, uint16

from ..._core.arrays import Layout, Routine
from ..._core.packed_operand import Packed
from ..runtime.gemm import PANEL_BYTES, gemm_routine, panels_for
from ..runtime.jit import inline, noinline
from ..runtime.networks import columns_of
from ..runtime.parallel import parallel_for, parallel_kernel
from ..runtime.prefetching import QUEUE_FIELDS, reset_queue
from ..runtime.processor import LINE_BYTES, REGISTER_BYTES
from ..runtime.records import address, call_routine, read_record, view
from ..runtime.simd import Vector, clear, load, local, pointer, primitive, shuffle, store
from ..runtime.threads import thread_count
from ..runtime.tiles import write_run
from .description import describe, open_description
from .registers import expand_row
from .rows import Span, Stored, span_of, words_for
from .sizes import lay_out, round_up, share_of, whole_groups

_LANES, _PANEL = LINE_BYTES // 4, PANEL_BYTES // 4
# A block's outputs and inputs. It stays in the second-level cache, and has long runs of each row of W.
_BLOCK, _TRANSPOSED_BLOCK = (128, 2048), (1024, 128)
# With few vectors, reading W takes most of the time, and still longer runs pay.
_SHORT_BATCH, _SHORT_TRANSPOSED_BLOCK = 32, (2048, 32)
_MAX_SUMS = 1 << 18
# With the batch last, the lines that so many outputs go to stay in the first-level cache.
_STRIDED_RUN = 8


class GemmPlan(NamedTuple):
    """An item has ``outputs`` × ``vectors`` sums, and takes ``inputs`` at a time. The rest is for scratch."""

    transposed: int
    outputs: int
    vectors: int
    inputs: int
    routine: int
    panel_pitch: int
    sums_pitch: int
    rows_pitch: int
    panels_at: int
    sums_at: int
    rows_at: int
    words_at: int
    staging_at: int


def plan_bfloat16_gemm(x: Layout, packed: Packed, y: Layout, transposed: bool) -> Routine:
    """y = x·Wᵀ, or x·W. Each output is one thread's sum, in an order that follows from the pattern."""
    batch, inputs = x.shape
    if x.strides[1] != 2 or inputs % 2:
        return _through_copy(x, packed, y, transposed)
    plan, memory = _cut_up(batch, y.shape[1], packed.scheme.m, transposed, gemm_routine(x.dtype, 1))
    description = describe(x, y, packed, plan)
    items = -(-y.shape[1] // plan.outputs) * -(-batch // plan.vectors)
    cycles = inputs * y.shape[1] * (batch + 12) / 64
    return lambda *addresses: parallel_for(_gemm, (address(description), *addresses), items, cycles, memory)


def _through_copy(x: Layout, packed: Packed, y: Layout, transposed: bool) -> Routine:
    """For an x that does not consist of pairs."""
    batch, inputs = x.shape
    padded = Layout.contiguous((batch, round_up(inputs, 2)), x.dtype)
    routine, run = plan_bfloat16_gemm(padded, packed, y, transposed), 64 if x.batch_inner else inputs

    def multiply(x_at: int, *others: int) -> None:
        copy = np.zeros(padded.shape, np.uint16)
        source, target = view(x._replace(dtype=copy.dtype), x_at), copy[:, :inputs]
        for k in range(0, inputs, run):
            target[:, k : k + run] = source[:, k : k + run]
        routine(address(copy), *others)

    return multiply


def _cut_up(batch: int, all_outputs: int, m: int, transposed: bool, routine: int) -> tuple[GemmPlan, int]:
    """The plan, and the scratch memory that it needs."""
    most, inputs = _BLOCK
    if transposed:
        most, inputs = _SHORT_TRANSPOSED_BLOCK if batch <= _SHORT_BATCH else _TRANSPOSED_BLOCK
    outputs = round_up(share_of(all_outputs, thread_count(), _PANEL, most), _PANEL)
    if transposed:
        outputs = width = whole_groups(outputs, m)
    else:
        inputs = width = whole_groups(inputs, math.lcm(m, 2))
    vectors, panels = share_of(batch, 1, 1, _MAX_SUMS // outputs), -(-outputs // _PANEL)
    # An odd number of lines between rows spreads them over the cache's sets.
    pitches = (round_up(inputs // 2, 8) * _PANEL + _LANES, panels * _PANEL + _LANES, round_up(width, 64) + 32)
    sizes = 4 * panels * pitches[0], 4 * vectors * pitches[1], 2 * _LANES * pitches[2]
    offsets, memory = lay_out(*sizes, 8 * words_for(width), 2 * width + REGISTER_BYTES)
    return GemmPlan(transposed, outputs, vectors, inputs, routine, *pitches, *offsets), memory


@primitive
def _interleaved(first: Any, second: Any) -> Any:
    order = [lane + side for lane in range(first.lanes) for side in (0, first.lanes)]
    result = Vector(first.dtype, len(order))
    return result, lambda context, builder, left, right: shuffle(builder, left, right, order)


@inline
def _pairs_at(memory: int, plan: GemmPlan, pair: int, output: int) -> Any:
    offset = output // _PANEL * plan.panel_pitch + pair * _PANEL + output % _PANEL
    return pointer(memory + plan.panels_at, float32) + offset


@noinline
def _fill_panels(memory: int, plan: GemmPlan, w: Stored, top: int, height: int, span: Span) -> None:
    """Expand a few rows at a time in the first-level cache, and turn them into lines of pairs."""
    rows, pitch = pointer(memory + plan.rows_at, uint16), plan.rows_pitch
    words, count = pointer(memory + plan.words_at, int64), 2 if plan.transposed else _LANES
    for first in range(0, height, count):
        for r in range(count):
            if first + r < height:
                expand_row(rows + r * pitch, words, memory + plan.staging_at, w, top + first + r, span)
            else:
                clear(rows + r * pitch, pitch)
        if plan.transposed:
            for column in range(0, span.width, _PANEL):
                pairs = _interleaved(load(rows + column, _PANEL), load(rows + (pitch + column), _PANEL))
                store(pointer(_pairs_at(memory, plan, first >> 1, column), uint16), pairs)
        else:
            target = _pairs_at(memory, plan, 0, first)
            for pair in range(0, (span.width + 1) >> 1, 8):
                for r in range(0, _LANES, 8):
                    square = columns_of(pointer(rows + r * pitch, float32) + pair, pitch >> 1)
                    for k in range(8):
                        store(target + ((pair + k) * _PANEL + r), square[k])


@parallel_kernel
def _gemm(item: int, memory: int, description: int, x_at: int, values: int, bitmap: int, y_at: int) -> None:
    x, w, y, rest = open_description(description, x_at, values, bitmap, y_at)
    plan, queue = read_record(GemmPlan, rest, 0), local(int64, 1, QUEUE_FIELDS)
    reset_queue(queue, description)
    ranges, all_inputs = -(-y.features // plan.outputs), w.rows if plan.transposed else w.columns
    first_vector, first_output = item // ranges * plan.vectors, item % ranges * plan.outputs
    vectors, outputs = min(plan.vectors, x.batch - first_vector), min(plan.outputs, y.features - first_output)
    sums, panels = pointer(memory + plan.sums_at, float32), panels_for(-(-outputs // _LANES))
    for first in range(0, all_inputs, plan.inputs):
        inputs = min(plan.inputs, all_inputs - first)
        if plan.transposed:
            _fill_panels(memory, plan, w, first, inputs, span_of(w, first_output, outputs))
        else:
            _fill_panels(memory, plan, w, first_output, outputs, span_of(w, first, inputs))
        left = x.address + first_vector * x.vector_stride + 2 * first, 0, x.vector_stride, 4
        right = memory + plan.panels_at, 4 * plan.panel_pitch, PANEL_BYTES
        to = sums, PANEL_BYTES, 4 * plan.sums_pitch, LINE_BYTES, 0
        call_routine(plan.routine, ((vectors, (inputs + 1) >> 1), panels, left, right, to, (first, queue)))
    run = outputs if y.feature_stride == 2 else _STRIDED_RUN
    for k in range(0, outputs, run):
        for v in range(vectors):
            at = y.address + (first_vector + v) * y.vector_stride + (first_output + k) * y.feature_stride
            write_run(
                at, y.feature_stride, sums + (v * plan.sums_pitch + k), min(run, outputs - k), y, float32
            )
