"""A wrapper, which is block-diagonal, times a few vectors or times a tile. It is read a block at a time."""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import int64

from ..._core.arrays import Layout, Routine, accumulator
from ..runtime.floats import FLOAT64, format_of
from ..runtime.gemm import PANEL_BYTES, gemm_routine, panels_for
from ..runtime.jit import address_of_routine, helper, inline
from ..runtime.parallel import parallel_for, parallel_kernel
from ..runtime.prefetching import QUEUE_FIELDS, reset_queue
from ..runtime.processor import LINE_BYTES
from ..runtime.records import address, as_row, call_routine, read_record
from ..runtime.simd import clear, itemsize, local, multiply_add, pointer, store
from ..runtime.threads import thread_count
from ..runtime.tiles import Vectors, read_run, write_run
from .description import VECTOR_FIELDS, placed
from .registers import (
    MOST_LANES,
    lane_sums,
    lanes_of,
    load_registers,
    load_widened,
    with_constant_format,
    zero_registers,
)
from .sizes import round_up, share_of, vector_fields

MAX_SIDE = 256
"""A block up to this side stays in the second-level cache."""

_CYCLES_PER_ENTRY, _BYTES_AHEAD = 1, 4096


class Wrapper(NamedTuple):
    """Blocks of ``side`` runs with as many entries, and their strides in bytes.

    The runs lie along memory: they are a block's rows, or if ``transposed`` its columns. Staged, they are
    ``pitch`` values apart. ``routine`` is the address of the code that multiplies, for tiles or for vectors.
    """

    format: int
    itemsize: int
    side: int
    block_stride: int
    run_stride: int
    entry_stride: int
    transposed: int
    pitch: int
    routine: int
    gemm: int  # that of the dense product, for tiles


NO_WRAPPER = Wrapper(*[0] * len(Wrapper._fields))
_WRAPPER_FIELDS = len(Wrapper._fields)


def wrapper_of(factor: Layout, for_tiles: bool) -> Wrapper:
    """The record for a factor of pattern (a, b, b, 1)."""
    side, (block, row, column, _), real = factor.shape[1], factor.strides, accumulator(factor.dtype)
    transposed = abs(row) < abs(column)
    strides = (block, column, row) if transposed else (block, row, column)
    routines = (
        (_routine(_by_gemm, real), gemm_routine(real, 1)) if for_tiles else (_routine(_by_blocks, real), 0)
    )
    pitch = round_up(side, MOST_LANES)
    return Wrapper(format_of(factor.dtype), factor.itemsize, side, *strides, transposed, pitch, *routines)


def staging_values(w: Wrapper) -> int:
    """The scratch for a block, and for a vector's inputs and outputs."""
    return (w.pitch + 2) * w.pitch


def plan_block_gemv(x: Layout, factor: Layout, y: Layout) -> Routine:
    """y = x·factorᵀ for a few vectors, each of the three in a dtype of its own. The routine takes them."""
    wrapper, blocks = wrapper_of(factor, for_tiles=False), factor.shape[0]
    description, share = (
        as_row(vector_fields(x), vector_fields(y), wrapper),
        share_of(blocks, thread_count(), 1, 64),
    )
    items, memory = -(-blocks // share), staging_values(wrapper) * accumulator(factor.dtype).itemsize
    cycles, length = _CYCLES_PER_ENTRY * factor.size * (1 + x.shape[0]) / 2, share * wrapper.side
    return lambda *addresses: parallel_for(
        _block_gemv, (address(description), length, *addresses), items, cycles, memory
    )


@parallel_kernel
def _block_gemv(
    item: int, memory: int, description: int, share: int, x_at: int, factor: int, y_at: int
) -> None:
    row, first = pointer(description, int64), item * share
    x, y = read_record(Vectors, row, 0), read_record(Vectors, row, 1)
    x, y = placed(x, 0, x_at + first * x.feature_stride), placed(y, 0, y_at)
    wrapper = read_record(Wrapper, row + 2 * VECTOR_FIELDS, 0)
    wrap_vectors(y, x, (first, min(share, y.features - first)), wrapper, factor, memory)


@inline
def wrap_vectors(y: Vectors, x: Vectors, features: Any, w: Wrapper, factor: int, staging: int) -> None:
    """Write y's ``features`` (first, count), which are whole blocks, from as many at the start of x."""
    call_routine(w.routine, (x, y, w, features, (factor, staging)))


@functools.cache
def _routine(step: Any, dtype: np.dtype) -> int:
    """Like the dense product it is compiled once, and only if there is a wrapper."""
    real = numba.from_dtype(dtype)

    def product(fields: Any) -> None:
        step(fields, real)

    return address_of_routine(product, f"wrapper{step.__name__}_{dtype.name}")


@inline
def _by_blocks(fields: Any, real: Any) -> None:
    x, y = read_record(Vectors, fields, 0), read_record(Vectors, fields, 1)
    w, rest = (
        read_record(Wrapper, fields + 2 * VECTOR_FIELDS, 0),
        fields + (2 * VECTOR_FIELDS + _WRAPPER_FIELDS),
    )
    first, count, factor, inputs = rest[0], rest[1], rest[2], pointer(rest[3], real)
    outputs, staging = inputs + w.pitch, rest[3] + 2 * w.pitch * itemsize(inputs)
    clear(inputs, w.pitch)
    for done in range(0, count, w.side):
        at, format = factor + (first + done) // w.side * w.block_stride, w.format
        if not _is_plain(w):
            _stage(pointer(staging, real), w, at, real)
            at, format = staging, FLOAT64  # Any but a half type stands for that of the sums.
        for vector in range(y.batch):
            source = x.address + vector * x.vector_stride + done * x.feature_stride
            read_run(inputs, source, x.feature_stride, w.side, x, real)
            if w.transposed:
                with_constant_format(_add_runs, (outputs, inputs, w, at), format, real)
            else:
                with_constant_format(_dot_runs, (outputs, inputs, w, at), format, real)
            target = y.address + vector * y.vector_stride + (first + done) * y.feature_stride
            write_run(target, y.feature_stride, outputs, w.side, y, real)


@inline
def _is_plain(w: Wrapper) -> bool:
    """Whether a block lies as it would be staged, but for its type."""
    return w.side == w.pitch and w.entry_stride == w.itemsize and w.run_stride == w.side * w.itemsize


@helper
def _stage(staging: Any, w: Wrapper, at: int, real: Any) -> None:
    """Widen the block at an address, with zeros up to the pitch and up to a multiple of four runs."""
    runs = Vectors(at, w.format, w.itemsize, w.side, w.side, w.run_stride, w.entry_stride)
    if w.side < w.pitch:
        clear(staging, (w.side + 3 & -4) * w.pitch)
    for run in range(w.side):
        read_run(staging + run * w.pitch, at + run * w.run_stride, w.entry_stride, w.side, runs, real)


@inline
def _four_runs(at: int, run: int, k: int, w: Wrapper, format: int, real: Any) -> Any:
    index = run * w.pitch + k
    return (
        load_widened(at, index, _BYTES_AHEAD, format, real),
        load_widened(at, index + w.pitch, _BYTES_AHEAD, format, real),
        load_widened(at, index + 2 * w.pitch, _BYTES_AHEAD, format, real),
        load_widened(at, index + 3 * w.pitch, _BYTES_AHEAD, format, real),
    )


@inline
def _dot_runs(outputs: Any, inputs: Any, w: Wrapper, at: int, format: int, real: Any) -> None:
    for run in range(0, w.side, 4):
        a = b = c = d = zero_registers(real, 1)
        for k in range(0, w.pitch, lanes_of(real)):
            (p, q, r, s), terms = _four_runs(at, run, k, w, format, real), load_registers(inputs + k, 1)
            a, b = multiply_add(p, terms, a), multiply_add(q, terms, b)
            c, d = multiply_add(r, terms, c), multiply_add(s, terms, d)
        store(outputs + run, lane_sums(a, b, c, d))


@inline
def _add_runs(outputs: Any, inputs: Any, w: Wrapper, at: int, format: int, real: Any) -> None:
    for k in range(0, w.pitch, lanes_of(real)):
        a = b = c = d = zero_registers(real, 1)
        for run in range(0, w.side, 4):
            p, q, r, s = _four_runs(at, run, k, w, format, real)
            a, b = multiply_add(p, inputs[run], a), multiply_add(q, inputs[run + 1], b)
            c, d = multiply_add(r, inputs[run + 2], c), multiply_add(s, inputs[run + 3], d)
        store(outputs + k, (a + b) + (c + d))


@inline
def wrap_tile(
    target: Any, source: Any, width: int, features: Any, w: Wrapper, factor: int, staging: Any
) -> None:
    """Multiply a tile's ``features`` (first, count), which are whole blocks. Each has ``width`` values."""
    call_routine(w.routine, (w, (target, source, width), features, (factor, staging)))


@inline
def _by_gemm(fields: Any, real: Any) -> None:
    w, rest = read_record(Wrapper, fields, 0), fields + _WRAPPER_FIELDS
    target, source, staging = pointer(rest[0], real), pointer(rest[1], real), pointer(rest[6], real)
    width, first, count, factor = rest[2], rest[3], rest[4], rest[5]
    size, queue = itemsize(staging), local(int64, 1, QUEUE_FIELDS)
    reset_queue(queue, factor)
    row, step = (size, w.pitch * size) if w.transposed else (w.pitch * size, size)
    # A tile of a line and a half is two lines that overlap.
    panel = LINE_BYTES // 2 if width * size % LINE_BYTES else PANEL_BYTES
    for done in range(0, count, w.side):
        _stage(staging, w, factor + (first + done) // w.side * w.block_stride, real)
        terms = source + done * width, panel, width * size
        sums = target + done * width, panel, width * size, LINE_BYTES, 0
        shape = (w.side, w.side), panels_for(-(-width * size // LINE_BYTES))
        call_routine(w.gemm, (*shape, (staging, 0, row, step), terms, sums, (0, queue)))
