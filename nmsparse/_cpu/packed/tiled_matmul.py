"""The product in tiles. An item is a range of outputs for a few tiles, which share W's blocks."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from ..._core.arrays import Layout, Routine, accumulator
from ..._core.packed_operand import Packed
from ..._core.scheme import Scheme
from ..runtime.jit import inline
from ..runtime.parallel import parallel_for, parallel_kernel
from ..runtime.processor import REGISTER_BYTES
from ..runtime.records import address, read_record
from ..runtime.side_by_side import compile_side_by_side
from ..runtime.simd import clear, pointer
from ..runtime.threads import thread_count
from ..runtime.tiles import staging_pitch, store_tile
from .batch_tiles import (
    TILE_REGISTERS,
    TILES,
    Tiles,
    compile_tile_copy,
    cut_masks,
    panel_depth,
    panel_of,
    part_of,
    plan_tiles,
    tile_count,
    tile_length,
    tile_width,
    tiles_of,
)
from .description import describe, open_description
from .micro_kernels import (
    DENSE_OUTPUTS,
    Block,
    WeightPanel,
    add_product,
    fill_block,
    narrowest_skipping_tile,
    transpose_masks,
)
from .registers import lanes_of, with_constant_format
from .rows import span_of, words_for
from .sizes import lay_out, pitch_for, round_up, share_of, whole_groups
from .wrapper_products import NO_WRAPPER, Wrapper, staging_values, wrap_tile, wrapper_of

# A block's outputs and inputs. Under a narrow tile, expanding W is most of the work, and likes long rows.
_BLOCK, _NARROW_BLOCK, _NARROW_TRANSPOSED_BLOCK = (256, 192), (128, 384), (512, 64)
# Half of a first-level cache, which another thread may share; more where an output would have few terms.
_PANEL_BYTES, _SPARSE_PANEL_BYTES = 16 << 10, 24 << 10


class BlockPlan(NamedTuple):
    """A block has ``outputs`` × ``inputs`` entries, and a panel ``depth`` inputs.

    A tile of at least ``skips_from`` registers gets the sparse micro-kernel. The rest is for scratch.
    """

    transposed: int
    outputs: int
    inputs: int
    depth: int
    skips_from: int
    registers: int
    tiles: int
    padded_outputs: int
    block_pitch: int
    words_pitch: int
    sums_at: int
    block_at: int
    words_at: int
    masks_at: int
    staging_at: int
    wrapped_at: int
    lists_at: int


_PLAN_FIELDS = len(BlockPlan._fields)


class Blocking(NamedTuple):
    """A :func:`block_kernel`, and about how large its blocks are. An item has ``tiles`` of ``registers``."""

    kernel: Any
    outputs: int
    inputs: int
    registers: int = TILE_REGISTERS
    tiles: int = TILES
    list_bytes: int = 0  # of further scratch, for each entry of a block


def plan_tiled(
    x: Layout, packed: Packed, y: Layout, transposed: bool, factors: Sequence[Layout] = ()
) -> Routine:
    """y = x·Wᵀ, or x·W. Each output is one thread's sum, so the cut into items changes no bit.

    With ``factors``, left and right, W is the core between them, and the routine takes them after y.
    """
    block = _BLOCK
    if 2 * x.shape[0] <= tile_length(accumulator(x.dtype).itemsize):
        block = _NARROW_TRANSPOSED_BLOCK if transposed else _NARROW_BLOCK
    return plan_blocks(Blocking(_multiply_tiles, *block), x, packed, y, transposed, factors)


def plan_blocks(
    blocking: Blocking, x: Layout, packed: Packed, y: Layout, transposed: bool, factors: Sequence[Layout]
) -> Routine:
    """:func:`plan_tiled` for any kernel of this kind."""
    left, right = [wrapper_of(factor, for_tiles=True) for factor in factors] or (NO_WRAPPER, NO_WRAPPER)
    real, (batch, outputs) = accumulator(x.dtype), y.shape
    plan, memory = _cut_up(blocking, outputs, packed.scheme, real.itemsize, transposed, left)
    description, cut = describe(x, y, packed, plan + left), plan_tiles(x, right, plan.registers)
    vectors = plan.tiles * tile_length(real.itemsize, plan.registers)
    items = -(-outputs // plan.outputs) * -(-batch // vectors)
    cycles = packed.values.size * (1 + batch * real.itemsize / REGISTER_BYTES / 2)

    def multiply(x_at: int, values: int, bitmap: int, y_at: int, left: int = 0, right: int = 0) -> None:
        _compile_kernels(blocking.kernel, real)
        tiles, _kept = cut(x_at, right)
        operands = address(description), tiles, values, bitmap, y_at, left, real
        parallel_for(blocking.kernel, operands, items, cycles, memory)

    return multiply


@functools.cache
def _compile_kernels(kernel: Any, real: np.dtype) -> None:
    on_no_items = functools.partial(parallel_for, kernel, (0, 0, 0, 0, 0, 0, real), 0, 0, 0)
    compile_side_by_side(on_no_items, functools.partial(compile_tile_copy, real))


def _cut_up(
    blocking: Blocking, all_outputs: int, scheme: Scheme, itemsize: int, transposed: bool, left: Wrapper
) -> tuple[BlockPlan, int]:
    """The plan, and the scratch memory that it needs."""
    (n, m, *_), tile_bytes = scheme, blocking.registers * REGISTER_BYTES
    share = share_of(all_outputs, thread_count(), 64, blocking.outputs)
    outputs, inputs = whole_groups(share, math.lcm(m, left.side or 1)), whole_groups(blocking.inputs, m)
    depth = panel_depth(m, _PANEL_BYTES if 2 * n >= m else _SPARSE_PANEL_BYTES)
    padded = round_up(outputs + DENSE_OUTPUTS, 16)
    height, width = (inputs, outputs) if transposed else (padded, inputs)
    staged = max(8 * staging_pitch.py_func(outputs), staging_values(left))
    offsets, memory = lay_out(
        blocking.tiles * padded * tile_bytes,
        height * pitch_for(width) * itemsize,
        height * words_for(width) * 8,
        -(-inputs // depth) * padded * 8,
        max(width * itemsize + REGISTER_BYTES, staged * itemsize),
        padded * tile_bytes if left.side else 0,
        padded * inputs * blocking.list_bytes,
    )
    cuts = outputs, inputs, depth, narrowest_skipping_tile(n, m), blocking.registers, blocking.tiles
    return BlockPlan(transposed, *cuts, padded, pitch_for(width), words_for(width), *offsets), memory


class Item(NamedTuple):
    """So many ``outputs`` for some of the tiles of x."""

    memory: int
    plan: BlockPlan
    x: Tiles
    first_tile: int
    last_tile: int
    outputs: int


@inline
def sums_of(item: Item, tile: int, real: Any) -> Any:
    """The sums for a tile, with a row for each output."""
    tile_bytes = item.plan.padded_outputs * item.plan.registers * REGISTER_BYTES
    return pointer(item.memory + item.plan.sums_at + (tile - item.first_tile) * tile_bytes, real)


@inline
def weight_panel(item: Item, inputs: int, first: int, real: Any) -> WeightPanel:
    """The weights for the panel from the block's ``first`` input."""
    memory, plan = item.memory, item.plan
    output_stride, input_stride = (1, plan.block_pitch) if plan.transposed else (plan.block_pitch, 1)
    weights = pointer(memory + plan.block_at, real) + first * input_stride
    masks = pointer(memory + plan.masks_at, int64) + first // plan.depth * plan.padded_outputs
    depth = min(plan.depth, inputs - first)
    return WeightPanel(item.outputs, depth, weights, output_stride, input_stride, masks)


@inline
def fill_masks(item: Item, w_panel: WeightPanel, first: int) -> None:
    """Give that panel each output's bits."""
    words, pitch = pointer(item.memory + item.plan.words_at, int64), item.plan.words_pitch
    if item.plan.transposed:
        transpose_masks(w_panel.masks, words, pitch, item.outputs, first, w_panel.depth)
    else:
        cut_masks(w_panel.masks, words, pitch, item.outputs, first, w_panel.depth)


def block_kernel(add_block: Any) -> Any:
    """A kernel that expands each block of W in turn, and calls ``add_block(item, first, inputs, real)``."""

    def multiply(
        number: int,
        memory: int,
        description: int,
        tiles: int,
        values: int,
        bitmap: int,
        y_at: int,
        left: int,
        real: Any,
    ) -> None:
        vectors, w, y, rest = open_description(description, 0, values, bitmap, y_at)
        plan = read_record(BlockPlan, rest, 0)
        x, transposed = tiles_of(vectors, tiles, plan.registers), plan.transposed != 0
        words, staging = pointer(memory + plan.words_at, int64), memory + plan.staging_at
        block = Block(
            pointer(memory + plan.block_at, real), plan.block_pitch, words, plan.words_pitch, staging
        )
        ranges, all_inputs = -(-y.features // plan.outputs), w.rows if transposed else w.columns
        first_tile, first_output = number // ranges * plan.tiles, number % ranges * plan.outputs
        last_tile = min(first_tile + plan.tiles, tile_count(x, real)) - 1
        outputs = min(plan.outputs, y.features - first_output)
        item = Item(memory, plan, x, first_tile, last_tile, outputs)
        for tile in range(first_tile, last_tile + 1):
            clear(sums_of(item, tile, real), (outputs + DENSE_OUTPUTS) * tile_width(x, tile, real))

        for first in range(0, all_inputs, plan.inputs):
            inputs = min(plan.inputs, all_inputs - first)
            top, height = (first, inputs) if transposed else (first_output, outputs)
            span = span_of(w, first_output, outputs) if transposed else span_of(w, first, inputs)
            with_constant_format(fill_block, (block, w, top, height, span), w.format, real)
            add_block(item, first, inputs, real)

        wrapper, room = read_record(Wrapper, rest + _PLAN_FIELDS, 0), pointer(staging, real)
        for tile in range(first_tile, last_tile + 1):
            sums, width = sums_of(item, tile, real), tile_width(x, tile, real)
            if wrapper.side:
                wrapped = pointer(memory + plan.wrapped_at, real)
                wrap_tile(wrapped, sums, width, (first_output, outputs), wrapper, left, room)
                sums = wrapped
            store_tile(part_of(y, x, tile, first_output, outputs, real), sums, width, room, real)

    multiply.__qualname__ = f"{add_block.__name__}_kernel"
    return parallel_kernel(multiply)


@inline
def _add_panels(item: Item, first: int, inputs: int, real: Any) -> None:
    _, plan, x, first_tile, last_tile, _ = item
    for tile in range(first_tile, last_tile + 1):
        sums, width = sums_of(item, tile, real), tile_width(x, tile, real)
        skips = width >= plan.skips_from * lanes_of(real)
        for k in range(0, inputs, plan.depth):
            w_panel = weight_panel(item, inputs, k, real)
            # Only the last tile can be narrower, so if any skips, the first does.
            if skips and tile == first_tile:
                fill_masks(item, w_panel, k)
            following = tile, first + k + w_panel.depth
            if k + w_panel.depth == inputs:
                following = (tile + 1, first) if tile < last_tile else (first_tile, first + inputs)
            add_product(sums, w_panel, panel_of(x, tile, first + k, *following, real), width, skips, real)


_multiply_tiles = block_kernel(_add_panels)
