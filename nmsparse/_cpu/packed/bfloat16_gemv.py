"""GEMV for W in bfloat16: ``vpexpandw`` places 32 weights, and ``vdpbf16ps`` multiplies them as they are."""

from typing import Any, NamedTuple

from numba import float32, int64, uint8, uint16

from ..._core.arrays import Layout, Routine
from ..._core.packed_operand import Packed
from ..runtime.floats import add_pair_products
from ..runtime.jit import inline
from ..runtime.parallel import parallel_for, parallel_kernel
from ..runtime.processor import REGISTER_BYTES
from ..runtime.records import address, read_record
from ..runtime.simd import Static, clear, copy_bytes, lane_sum, load, local, pointer, size, splat, store
from ..runtime.threads import thread_count
from ..runtime.tiles import write_run
from .description import describe, open_description
from .registers import expand_pairs
from .rows import open_row, prefetch_bits, span_of, words_for
from .sizes import lay_out, round_up, share_of

VECTORS = 4
_ONE, _SEVERAL = Static(1), Static(VECTORS)
_BYTES_AHEAD = 4096


class DotPlan(NamedTuple):
    """An item has ``outputs`` rows of W. The rest places the buffers in scratch memory."""

    outputs: int
    rows_ahead: int
    pitch: int
    inputs_at: int
    outputs_at: int
    words_at: int
    staging_at: int


def plan_bfloat16_gemv(x: Layout, packed: Packed, y: Layout, transposed: bool) -> Routine:
    """y = x·Wᵀ only. Each output is one thread's sum, so the cut into items changes no bit."""
    (batch, inputs), outputs = x.shape, y.shape[1]
    share, pitch = share_of(outputs, 4 * thread_count(), 16, 128), round_up(inputs, 64) + 32
    vectors, ahead = round_up(batch, VECTORS), -(-_BYTES_AHEAD // (2 * packed.values.shape[1]))
    sizes = 2 * vectors * pitch, 4 * vectors * share, 8 * words_for(inputs), 2 * inputs + REGISTER_BYTES
    offsets, memory = lay_out(*sizes)
    description = describe(x, y, packed, DotPlan(share, ahead, pitch, *offsets))
    items, cycles = -(-outputs // share), inputs * outputs * vectors / 32
    return lambda *addresses: parallel_for(_gemv, (address(description), *addresses), items, cycles, memory)


@inline
def _dot_row(outputs: Any, inputs: Any, row: Any, plan: DotPlan, count: Any) -> None:
    """A row's dot products with ``count`` vectors. Each half of a word of bits has sums of its own."""
    (at, words, width, ahead), sums = row, local(float32, VECTORS, 32)
    for k in range(2 * size(count)):
        store(sums + 16 * k, splat(0, float32, 16))
    for word in range((width + 63) >> 6):
        for half in range(2):
            weights, at = expand_pairs(at, words, 2 * word + half, ahead)
            for v in range(size(count)):
                total, terms = sums + 16 * (2 * v + half), inputs + (v * plan.pitch + 64 * word + 32 * half)
                store(total, add_pair_products(weights, load(terms, 32), load(total, 16)))
    for v in range(size(count)):
        outputs[v * plan.outputs] = lane_sum(load(sums + 32 * v, 32))


@parallel_kernel
def _gemv(item: int, memory: int, description: int, x_at: int, values: int, bitmap: int, y_at: int) -> None:
    x, w, y, rest = open_description(description, x_at, values, bitmap, y_at)
    plan, span = read_record(DotPlan, rest, 0), span_of(w, int64(0), w.columns)
    inputs, outputs = pointer(memory + plan.inputs_at, uint16), pointer(memory + plan.outputs_at, float32)
    words, first = pointer(memory + plan.words_at, int64), item * plan.outputs
    for v in range(x.batch):
        at, target = x.address + v * x.vector_stride, inputs + v * plan.pitch
        clear(target + w.columns, plan.pitch - w.columns)
        if x.feature_stride == 2:
            copy_bytes(pointer(target, uint8), pointer(at, uint8), 2 * w.columns)
        else:
            for k in range(w.columns):
                target[k] = pointer(at + k * x.feature_stride, uint16)[0]
    length = min(plan.outputs, w.rows - first)
    for r in range(length):
        prefetch_bits(w, first + r + 2 * plan.rows_ahead, span)
        at = open_row(words, memory + plan.staging_at, w, first + r, span)
        row = at, words, w.columns, plan.rows_ahead * w.row_stride
        for v in range(0, x.batch, VECTORS):
            if v + 1 == x.batch:
                _dot_row(outputs + (v * plan.outputs + r), inputs + v * plan.pitch, row, plan, _ONE)
            else:
                _dot_row(outputs + (v * plan.outputs + r), inputs + v * plan.pitch, row, plan, _SEVERAL)
    for v in range(x.batch):
        at = y.address + v * y.vector_stride + first * y.feature_stride
        write_run(at, y.feature_stride, outputs + v * plan.outputs, length, y, float32)
