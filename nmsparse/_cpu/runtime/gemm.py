"""The small dense product that Kronecker-sparse and packed kernels share, and its micro-kernel.

Its unit is a cache line of values: ``target[row, line] = Σ_k left[row, k] · right[k, line]``. An entry of
``left`` is a *group* of adjacent values, repeated along the line. With groups of one value this is an
ordinary matrix product. A larger group does that many products at once, whose values lie interleaved.

In bfloat16 a value is a pair, for two consecutive k, and the target is float32.

It is compiled once for each dtype and group, and kernels call it by its address.
"""

import functools
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import int64, types, uint32
from numba.core import cgutils

from .floats import emit_bfloat16_dot
from .jit import address_of_routine, inline, noinline
from .prefetching import next_prefetch
from .processor import HAS_AVX512, LINE_BYTES
from .records import read_record
from .simd import (
    I64,
    Static,
    emit_call,
    emit_load,
    emit_prefetch,
    emit_store,
    local,
    pointer,
    primitive,
    shuffle,
)

# The micro-kernel's sums fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
PANEL_ROWS, PANEL_LINES = 6, 4 if HAS_AVX512 else 1
PANEL_BYTES = PANEL_LINES * LINE_BYTES
# So much of ``right`` meets all the rows before the next part does, and stays in the second-level cache.
RIGHT_BYTES = 256 << 10

_ROW_COUNTS = PANEL_ROWS, 4, 2, 1


class Gemm(NamedTuple):
    """One product, in panels of ``lines`` lines. An operand is an address and its strides in bytes.

    Each panel may have a ``left`` of its own, and then many narrow products run as one.
    """

    rows: int
    depth: int
    panels: int
    lines: int
    last_lines: int
    left: int
    left_panel: int
    left_row: int
    left_step: int
    right: int
    right_panel: int  # The lines within a panel are adjacent.
    right_step: int
    target: int
    target_panel: int
    target_row: int
    target_line: int
    slots: int  # The address of a table that gives each row its place in the target, or 0.
    adds: int  # Whether the target keeps what it held.
    ahead: int  # The address of a prefetch queue.


_LEFT_STEP = Gemm._fields.index("left_step")


def count_steps(rows: int, panels: int, depth: int) -> int:
    """About how many addresses a product prefetches."""
    return -(-rows // PANEL_ROWS) * panels * depth


@inline
def panels_for(lines: int) -> tuple[int, int, int]:
    """The number of panels that hold so many lines, and the lines of each and of the last."""
    panels = (lines + PANEL_LINES - 1) // PANEL_LINES
    return panels, PANEL_LINES if panels > 1 else lines, lines - (panels - 1) * PANEL_LINES


@functools.cache
def gemm_routine(dtype: np.dtype, group: int) -> int:
    """The address of the product for groups of so many values. It takes the fields of :class:`Gemm`."""
    bits, lanes = Static(8 * dtype.itemsize), Static(group)

    def product(fields: Any) -> None:
        _by_panels(fields, bits, lanes)

    return address_of_routine(product, f"gemm_{dtype.name}_{group}")


@inline
def _next_rows(remaining: int) -> int:
    """Fewer than four rows leave the multipliers idle, so 8 splits as 4 + 4."""
    return 6 if remaining >= 6 and remaining != 8 else 4 if remaining >= 4 else 2 if remaining >= 2 else 1


@inline
def _by_panels(fields: Any, bits: Any, group: Any) -> None:
    p, targets = read_record(Gemm, fields, 0), local(int64, 1, PANEL_ROWS)
    part, first = p.panels, int64(0)  # A literal would have the next step compiled twice.
    if p.panels * p.depth * PANEL_BYTES > RIGHT_BYTES:
        part = RIGHT_BYTES // (p.depth * PANEL_BYTES) + 1
    while first < p.panels:
        row, stop = int64(0), first + part if first + part < p.panels else p.panels
        while row < p.rows:
            rows = _next_rows(p.rows - row)
            for r in range(PANEL_ROWS):
                slot = int64(pointer(p.slots, uint32)[row + r]) if p.slots and r < rows else row + r
                targets[r] = p.target + slot * p.target_row
            _along_rows(fields, (row, rows, first, stop), targets, bits, group)
            row += rows
        first = stop


@noinline
def _along_rows(fields: Any, extent: Any, targets: Any, bits: Any, group: Any) -> None:
    row, rows, first, stop = extent
    for panel in range(first, stop):
        p = read_record(Gemm, fields, 0)
        shape = rows, p.lines if panel + 1 < p.panels else p.last_lines
        starts = (
            p.left + row * p.left_row + panel * p.left_panel,
            p.right + panel * p.right_panel,
            panel * p.target_panel,
        )
        ahead = next_prefetch(pointer(p.ahead, int64), p.depth)
        _micro_kernel(p, shape, starts, ahead, (fields + _LEFT_STEP, targets), bits, group)


@primitive
def _micro_kernel(p: Any, shape: Any, starts: Any, ahead: Any, pointers: Any, bits: Any, group: Any) -> Any:
    """One panel of the target, by the variant that keeps exactly its rows and lines in registers."""
    line = (
        ir.VectorType(ir.DoubleType(), 8) if bits.literal_value == 64 else ir.VectorType(ir.FloatType(), 16)
    )
    add_product = emit_bfloat16_dot if bits.literal_value == 16 else _emit_multiply_add

    def emit(context: Any, builder: Any, *values: Any) -> None:
        fields, (rows, lines), (left, right, target), upcoming, (left_step, targets) = (
            cgutils.unpack_tuple(builder, each) for each in values[:5]
        )
        panel = Gemm(*fields)._replace(left=left, left_step=left_step, right=right, target=target)
        done = builder.append_basic_block("done")
        variants = builder.switch(builder.add(builder.mul(rows, I64(PANEL_LINES)), lines), done)
        for row_count in _ROW_COUNTS:
            for line_count in range(1, PANEL_LINES + 1):
                builder.position_at_end(builder.append_basic_block("variant"))
                variants.add_case(I64(row_count * PANEL_LINES + line_count), builder.block)
                variant = panel._replace(rows=row_count, lines=line_count)
                sums = _emit_sums(builder, variant, line, group.literal_value, add_product, *upcoming)
                _emit_results(builder, variant, targets, sums)
                builder.branch(done)
        builder.position_at_end(done)

    return types.none, emit


def _emit_multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return emit_call(builder, "fmuladd", total.type, left, right, total)


def _spaced(builder: Any, start: Any, stride: Any, count: int) -> list[Any]:
    """Emit ``count`` addresses from ``start`` on."""
    return [builder.add(start, builder.mul(stride, I64(index))) for index in range(count)]


def _emit_values(builder: Any, start: Any, offset: Any, value: Any, lanes: int) -> Any:
    at = builder.gep(builder.inttoptr(start, cgutils.voidptr_t), [offset])
    return emit_load(builder, builder.bitcast(at, value.as_pointer()), lanes)


def _emit_sums(
    builder: Any, p: Any, line: Any, group: int, add_product: Any, upcoming: Any, pace: Any
) -> list[Any]:
    """Emit the loop over the depth, which is at least 1.

    ``p.left_step`` is a pointer, which each step reads again. If LLVM knew the stride to be constant, it
    would give each row an addition of its own in place of one shared offset.
    """
    lefts = _spaced(builder, p.left, p.left_row, p.rows)
    rights = _spaced(builder, p.right, I64(LINE_BYTES), p.lines)
    before, (loop, after) = builder.block, map(builder.append_basic_block, ("depth", "summed"))
    builder.branch(loop)
    builder.position_at_end(loop)
    k, offset = builder.phi(I64), builder.phi(I64)
    running, sums = [[builder.phi(line) for _ in rights] for _ in lefts], []

    emit_prefetch(builder, builder.inttoptr(builder.add(upcoming, builder.mul(k, pace)), cgutils.voidptr_t))
    lines = [
        _emit_values(builder, at, builder.mul(k, p.right_step), line.element, line.count) for at in rights
    ]
    for at, row in zip(lefts, running, strict=True):
        entry = _emit_values(builder, at, offset, line.element, group)
        entry = shuffle(builder, entry, entry, [lane % group for lane in range(line.count)])
        terms = zip(lines, row, strict=True)
        sums.append([add_product(builder, entry, *pair) for pair in terms])

    counters = builder.add(k, I64(1)), builder.add(offset, builder.load_atomic(p.left_step, "monotonic", 8))
    for phi, later in zip(chain((k, offset), *running), chain(counters, *sums), strict=True):
        phi.add_incoming(phi.type(None), before)
        phi.add_incoming(later, loop)
    _keep_rolled(builder.cbranch(builder.icmp_signed("!=", counters[0], p.depth), loop, after))
    builder.position_at_end(after)
    return sums


def _keep_rolled(branch: Any) -> None:
    """For AMD's cores LLVM would unroll this branch's loop, and the sums would no longer fit in registers."""
    module = branch.module
    option = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, option  # A loop's node starts with itself.
    branch.set_metadata("llvm.loop", loop)


def _emit_results(builder: Any, p: Any, table: Any, sums: list[Any]) -> None:
    """Emit the stores. ``p.target`` is an offset from the table's addresses."""
    starts = [builder.load(builder.gep(table, [I64(row)])) for row in range(p.rows)]
    offsets = _spaced(builder, p.target, p.target_line, p.lines)
    results = [
        (builder.inttoptr(builder.add(start, offset), total.type.as_pointer()), total)
        for start, row in zip(starts, sums, strict=True)
        for offset, total in zip(offsets, row, strict=True)
    ]
    with builder.if_else(cgutils.is_null(builder, p.adds)) as (replacing, adding):
        with replacing:
            for at, total in results:
                emit_store(builder, at, total)
        with adding:
            for at, total in results:
                emit_store(builder, at, builder.fadd(builder.load(at, align=1), total))
