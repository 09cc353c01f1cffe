"""The gradient of the values: at each kept position, a dot product along the batch.

An item is a block of W. A row's tile of dy stays in registers while it meets the row's kept features of x.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from ..._arrays import Layout, Routine, accumulator, on_views
from ..._operands import Packed
from ..jit import inline
from ..processor import REGISTER_BYTES
from ..records import KEPT_PLANS, address, view
from ..simd import clear, count_bits, pointer, size
from ..team import run_on_team, team_kernel
from ..threads import thread_count
from ..tiles import Vectors, write_run
from .batch import (
    Panel,
    Tiles,
    cut_into_tiles,
    cut_masks,
    feature_of,
    look_ahead,
    panel_depth,
    panel_of,
    rounds,
    tile_count,
    tile_width,
    with_constant_width,
)
from .planning import lay_out, pitch_for, share_of, vector_fields, whole_groups
from .registers import add_dot_products, lanes_of, load_registers
from .rows import (
    Span,
    Stored,
    group_bits,
    has_no_gaps,
    prefetch_bits,
    read_bits,
    slots_in,
    span_of,
    stored_fields,
    words_for,
)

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

    def differentiate(x: np.ndarray, dy: np.ndarray, bitmap: np.ndarray, dw: np.ndarray) -> None:
        _differentiate(x, dy, packed._replace(values=dw, bitmap=bitmap))

    return on_views(view, [x, dy, packed.bitmap, packed.values], differentiate)


def _differentiate(x: np.ndarray, dy: np.ndarray, packed: Packed) -> None:
    w = stored_fields(packed, address(packed.values), address(packed.bitmap))
    real, dw = accumulator(x.dtype), packed.values
    plan, memory = _plan(len(dw), packed.m, real.itemsize, thread_count())
    items = -(-len(dw) // plan.rows) * -(-packed.columns // plan.columns)
    parts = rounds(len(x), max(x.shape[1], dy.shape[1]), real.itemsize)
    unrounded = dw if len(parts) == 1 or dw.dtype == real else np.empty(dw.shape, real)
    for part in parts:
        earlier = 0 if part is parts[0] else address(unrounded)
        sums = dw if part is parts[-1] else unrounded
        target = vector_fields(sums, address(sums))
        cycles = dw.size * (2 + len(x[part]) * real.itemsize / REGISTER_BYTES / 2)
        with cut_into_tiles(x[part]) as x_tiles, cut_into_tiles(dy[part]) as dy_tiles:
            operands = (x_tiles, dy_tiles, w, target), earlier, tuple(plan), real
            run_on_team(_differentiate_block, operands, items, cycles, memory)


@functools.lru_cache(KEPT_PLANS)
def _plan(all_rows: int, m: int, itemsize: int, threads: int) -> tuple[GradientPlan, int]:
    rows, columns = share_of(all_rows, threads, 16, _ROWS), whole_groups(_COLUMNS, m)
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
    for r in range(block.rows):
        look_ahead(panel, r)
        left, target = block.masks[r], block.sums + block.ends[r]
        row = load_registers(block.dy + r * size(registers) * lanes_of(real), registers)
        block.ends[r] += count_bits(left)
        for _ in range(count_bits(left) >> 3):
            left, target = add_dot_products(target, row, panel.features, left, 8), target + 8
        if count_bits(left) >= 4:
            left, target = add_dot_products(target, row, panel.features, left, 4), target + 4
        while left:
            left, target = add_dot_products(target, row, panel.features, left, 1), target + 1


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


@team_kernel
def _differentiate_block(item: int, memory: int, arrays: Any, earlier: int, fields: Any, real: Any) -> None:
    x_fields, dy_fields, w_fields, dw_fields = arrays
    x, dy, w, dw = Tiles(*x_fields), Tiles(*dy_fields), Stored(*w_fields), Vectors(*dw_fields)
    plan = GradientPlan(*fields)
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
            following = (
                (tile, span.left + k + plan.depth) if k + plan.depth < span.width else (tile + 1, span.left)
            )
            block = PanelRows(
                rows, masks + k // plan.depth * rows, feature_of(dy, tile, top, real), sums, ends
            )
            panel = panel_of(x, tile, span.left + k, *following, real)
            with_constant_width(_dot_panel, (block, panel), tile_width(x, tile, real), real)

    for r in range(rows):
        slots, row_words = sums + r * plan.sums_pitch, words + r * plan.words_pitch
        if not has_no_gaps(row_words, ends[r] - r * plan.sums_pitch, w, span):
            _open_gaps(pointer(memory + plan.slots_at, real), slots, row_words, w, span)
            slots = pointer(memory + plan.slots_at, real)
        _write_row(dw, earlier, (top + r) * dw.features + span.first_slot, slots, slot_count, real)
