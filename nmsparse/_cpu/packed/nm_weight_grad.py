"""The gradient of the values: at each kept position, a dot product along the batch.

An item is a block of W. A row's tile of dy stays in registers while it meets the row's kept features of x.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64

from ..._core.arrays import Layout, Routine, accumulator
from ..._core.packed_operand import Packed
from ..runtime.jit import inline
from ..runtime.parallel import parallel_for, parallel_kernel
from ..runtime.processor import REGISTER_BYTES
from ..runtime.records import address, read_record
from ..runtime.simd import clear, count_bits, local, pointer, size
from ..runtime.threads import thread_count
from ..runtime.tiles import Vectors, write_run
from .batch_tiles import (
    TILE_REGISTERS,
    Panel,
    chunks_of,
    cut_masks,
    feature_of,
    panel_depth,
    panel_of,
    plan_tiles,
    prefetch_panel,
    shortened,
    tile_count,
    tile_width,
    tiles_of,
    with_constant_width,
)
from .description import describe, open_description
from .registers import MOST_LANES, add_dot_products, copy_registers, lanes_of
from .rows import (
    Span,
    Stored,
    group_bits,
    has_no_gaps,
    prefetch_bits,
    read_bits,
    slots_in,
    span_of,
    words_for,
)
from .sizes import lay_out, pitch_for, share_of, whole_groups

_ROWS, _COLUMNS, _PANEL_BYTES = 256, 384, 24 << 10


class GradientPlan(NamedTuple):
    """An item has ``rows`` × ``columns`` entries of W. The rest lays out scratch memory."""

    rows: int
    columns: int
    depth: int
    sums_pitch: int
    words_pitch: int
    sums_at: int
    words_at: int
    masks_at: int
    ends_at: int
    slots_at: int


def plan_nm_weight_grad(x: Layout, dy: Layout, packed: Packed) -> Routine:
    """Fill the values with dyᵀ·x at the kept positions. Each is one thread's sum, in the batch's order."""
    real, dw = accumulator(x.dtype), packed.values
    *first, last = chunks_of(x.shape[0], max(x.shape[1], dy.shape[1]), real.itemsize)

    def plan(part: range, target: Layout) -> Routine:
        return _plan_chunk(shortened(x, len(part)), shortened(dy, len(part)), packed._replace(values=target))

    finish = plan(last, dw)
    if not first:
        return lambda *addresses: finish(*addresses, 0)
    add = plan(first[0], Layout.contiguous(dw.shape, real))

    def differentiate(x_at: int, dy_at: int, bitmap: int, dw_at: int) -> None:
        room = None if dw.dtype == real else np.empty(dw.shape, real)
        sums = dw_at if room is None else address(room)
        for part in *first, last:
            routine, target = (finish, dw_at) if part is last else (add, sums)
            x_from, dy_from = x_at + part.start * x.strides[0], dy_at + part.start * dy.strides[0]
            routine(x_from, dy_from, bitmap, target, sums if part.start else 0)

    return differentiate


def _plan_chunk(x: Layout, dy: Layout, packed: Packed) -> Routine:
    """After the usual addresses, the routine takes that of the earlier chunks' sums, or 0."""
    real, dw = accumulator(x.dtype), packed.values
    plan, memory = _cut_up(dw.shape[0], packed.scheme.m, real.itemsize)
    description, cut_x, cut_dy = describe(x, dy, packed, plan), plan_tiles(x), plan_tiles(dy)
    items = -(-dw.shape[0] // plan.rows) * -(-packed.columns // plan.columns)
    cycles = dw.size * (2 + x.shape[0] * real.itemsize / REGISTER_BYTES / 2)

    def differentiate(x_at: int, dy_at: int, *others: int) -> None:
        (x_tiles, _x_kept), (dy_tiles, _dy_kept) = cut_x(x_at), cut_dy(dy_at)
        operands = address(description), x_tiles, dy_tiles, *others, real
        parallel_for(_differentiate_block, operands, items, cycles, memory)

    return differentiate


def _cut_up(all_rows: int, m: int, itemsize: int) -> tuple[GradientPlan, int]:
    """The plan, and the scratch memory that it needs."""
    rows, columns = share_of(all_rows, thread_count(), 16, _ROWS), whole_groups(_COLUMNS, m)
    depth, pitch, words = panel_depth(m, _PANEL_BYTES), pitch_for(columns), words_for(columns)
    offsets, memory = lay_out(
        rows * pitch * itemsize,
        rows * words * 8,
        -(-columns // depth) * rows * 8,
        rows * 8,
        columns * itemsize,
    )
    return GradientPlan(rows, columns, depth, pitch, words, *offsets), memory


class PanelRows(NamedTuple):
    """Rows of W in a panel: their bits, their tile of dy, and how far each has got in ``sums``."""

    rows: int
    masks: Any
    dy: Any
    sums: Any
    ends: Any


@inline
def _dot_panel(block: PanelRows, panel: Panel, registers: Any, real: Any) -> None:
    """The micro-kernel: add to each row's sums from its end onward, and move the end past them."""
    row = local(real, TILE_REGISTERS, MOST_LANES)
    for r in range(block.rows):
        prefetch_panel(panel, r)
        left, target = block.masks[r], block.sums + block.ends[r]
        copy_registers(row, block.dy + r * size(registers) * lanes_of(real), registers)
        block.ends[r] += count_bits(left)
        for _ in range(count_bits(left) >> 3):
            left, target = add_dot_products(target, row, registers, panel.features, left, 8), target + 8
        if count_bits(left) >= 4:
            left, target = add_dot_products(target, row, registers, panel.features, left, 4), target + 4
        while left:
            left, target = add_dot_products(target, row, registers, panel.features, left, 1), target + 1


@inline
def _open_gaps(slots: Any, sums: Any, words: Any, w: Stored, span: Span) -> None:
    """Put a row's sums into their groups' slots."""
    for column in range(0, span.width, w.m):
        kept = count_bits(group_bits(words, column, w, span))
        for k in range(w.n):
            slots[k] = sums[k] if k < kept else 0
        slots, sums = slots + w.n, sums + kept


@inline
def _write_row(dw: Vectors, earlier: int, first: int, slots: Any, count: int, real: Any) -> None:
    """Write ``count`` slots from the ``first`` of all, with what earlier parts of the batch gave."""
    if earlier:
        for k in range(count):
            slots[k] += pointer(earlier, real)[first + k]
    write_run(dw.address + first * dw.itemsize, dw.itemsize, slots, count, dw, real)


@parallel_kernel
def _differentiate_block(
    item: int,
    memory: int,
    description: int,
    x_at: int,
    dy_at: int,
    bitmap: int,
    dw_at: int,
    earlier: int,
    real: Any,
) -> None:
    inputs, w, outputs, rest = open_description(description, 0, dw_at, bitmap, 0)
    x, dy = tiles_of(inputs, x_at, int64(TILE_REGISTERS)), tiles_of(outputs, dy_at, int64(TILE_REGISTERS))
    plan = read_record(GradientPlan, rest, 0)
    dw = Vectors(dw_at, w.format, w.itemsize, w.rows, w.row_stride // w.itemsize, w.row_stride, w.itemsize)
    sums, words = pointer(memory + plan.sums_at, real), pointer(memory + plan.words_at, int64)
    masks, ends = pointer(memory + plan.masks_at, int64), pointer(memory + plan.ends_at, int64)
    spans = -(-w.columns // plan.columns)
    top, span = item // spans * plan.rows, span_of(w, item % spans * plan.columns, plan.columns)
    rows, slot_count = min(plan.rows, w.rows - top), slots_in(w, span)
    for r in range(rows):
        prefetch_bits(w, top + r + 8, span)
        kept = read_bits(words + r * plan.words_pitch, w, top + r, span)
        clear(sums + r * plan.sums_pitch, max(kept, slot_count))
    for k in range(0, span.width, plan.depth):
        cut_masks(
            masks + k // plan.depth * rows, words, plan.words_pitch, rows, k, min(plan.depth, span.width - k)
        )

    for tile in range(tile_count(x, real)):
        for r in range(rows):
            ends[r] = r * plan.sums_pitch
        for k in range(0, span.width, plan.depth):
            after = k + plan.depth
            following = (tile, span.left + after) if after < span.width else (tile + 1, span.left)
            its_masks = masks + k // plan.depth * rows
            block = PanelRows(rows, its_masks, feature_of(dy, tile, top, real), sums, ends)
            panel = panel_of(x, tile, span.left + k, *following, real)
            with_constant_width(_dot_panel, (block, panel), tile_width(x, tile, real), real)

    for r in range(rows):
        slots, row_words = sums + r * plan.sums_pitch, words + r * plan.words_pitch
        if not has_no_gaps(row_words, ends[r] - r * plan.sums_pitch, w, span):
            _open_gaps(pointer(memory + plan.slots_at, real), slots, row_words, w, span)
            slots = pointer(memory + plan.slots_at, real)
        _write_row(dw, earlier, (top + r) * dw.features + span.first_slot, slots, slot_count, real)
