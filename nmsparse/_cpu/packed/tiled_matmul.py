"""The product in tiles. An item is a range of outputs for a few tiles, which share W's blocks."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from ..._core.arrays import Layout, Routine, accumulator
from ..._core.packed_operand import Packed
from ..runtime.jit import inline
from ..runtime.parallel import parallel_for, parallel_kernel
from ..runtime.processor import REGISTER_BYTES
from ..runtime.records import address, read_record
from ..runtime.side_by_side import compile_side_by_side
from ..runtime.simd import clear, pointer
from ..runtime.threads import thread_count
from ..runtime.tiles import staging_pitch, store_tile
from .batch_tiles import (
    TILE_BYTES,
    TILES,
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


_PLAN_FIELDS = len(BlockPlan._fields)


def plan_tiled(
    x: Layout, packed: Packed, y: Layout, transposed: bool, factors: Sequence[Layout] = ()
) -> Routine:
    """y = x·Wᵀ, or x·W. Each output is one thread's sum, so the cut into items changes no bit.

    With ``factors``, left and right, W is the core between them, and the routine takes them after y.
    """
    left, right = [wrapper_of(factor, for_tiles=True) for factor in factors] or (NO_WRAPPER, NO_WRAPPER)
    real, (batch, outputs), block = accumulator(x.dtype), y.shape, _BLOCK
    if 2 * batch <= tile_length(real.itemsize):
        block = _NARROW_TRANSPOSED_BLOCK if transposed else _NARROW_BLOCK
    plan, memory = _cut_up(block, outputs, packed.scheme.n, packed.scheme.m, real.itemsize, transposed, left)
    description, cut = describe(x, y, packed, plan + left), plan_tiles(x, right)
    items = -(-outputs // plan.outputs) * -(-batch // (plan.tiles * tile_length(real.itemsize)))
    cycles = packed.values.size * (1 + batch * real.itemsize / REGISTER_BYTES / 2)

    def multiply(x_at: int, values: int, bitmap: int, y_at: int, left: int = 0, right: int = 0) -> None:
        _compile_kernels(real)
        tiles, _kept = cut(x_at, right)
        operands = address(description), tiles, values, bitmap, y_at, left, real
        parallel_for(_multiply_tiles, operands, items, cycles, memory)

    return multiply


@functools.cache
def _compile_kernels(real: np.dtype) -> None:
    on_no_items = functools.partial(parallel_for, _multiply_tiles, (0, 0, 0, 0, 0, 0, real), 0, 0, 0)
    compile_side_by_side(on_no_items, functools.partial(compile_tile_copy, real))


def _cut_up(
    block: tuple[int, int], all_outputs: int, n: int, m: int, itemsize: int, transposed: bool, left: Wrapper
) -> tuple[BlockPlan, int]:
    """The plan, and the scratch memory that it needs."""
    outputs = whole_groups(share_of(all_outputs, thread_count(), 64, block[0]), math.lcm(m, left.side or 1))
    inputs = whole_groups(block[1], m)
    depth = panel_depth(m, _PANEL_BYTES if 2 * n >= m else _SPARSE_PANEL_BYTES)
    padded = round_up(outputs + DENSE_OUTPUTS, 16)
    height, width = (inputs, outputs) if transposed else (padded, inputs)
    staged = max(8 * staging_pitch.py_func(outputs), staging_values(left))
    offsets, memory = lay_out(
        TILES * padded * TILE_BYTES,
        height * pitch_for(width) * itemsize,
        height * words_for(width) * 8,
        -(-inputs // depth) * padded * 8,
        max(width * itemsize + REGISTER_BYTES, staged * itemsize),
        padded * TILE_BYTES if left.side else 0,
    )
    cuts = outputs, inputs, depth, narrowest_skipping_tile(n, m), TILES
    return BlockPlan(transposed, *cuts, padded, pitch_for(width), words_for(width), *offsets), memory


@inline
def _sums_of(memory: int, plan: BlockPlan, tile: int, real: Any) -> Any:
    return pointer(memory + plan.sums_at + tile % plan.tiles * plan.padded_outputs * TILE_BYTES, real)


@inline
def _weight_panel(
    memory: int, plan: BlockPlan, outputs: int, inputs: int, first: int, transposed: bool, real: Any
) -> WeightPanel:
    """The weights for the panel from the block's ``first`` input."""
    output_stride, input_stride = (1, plan.block_pitch) if transposed else (plan.block_pitch, 1)
    weights = pointer(memory + plan.block_at, real) + first * input_stride
    masks = pointer(memory + plan.masks_at, int64) + first // plan.depth * plan.padded_outputs
    return WeightPanel(outputs, min(plan.depth, inputs - first), weights, output_stride, input_stride, masks)


@parallel_kernel
def _multiply_tiles(
    item: int,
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
    x, plan = tiles_of(vectors, tiles), read_record(BlockPlan, rest, 0)
    transposed = plan.transposed != 0
    words, staging = pointer(memory + plan.words_at, int64), memory + plan.staging_at
    block = Block(pointer(memory + plan.block_at, real), plan.block_pitch, words, plan.words_pitch, staging)
    ranges, all_inputs = -(-y.features // plan.outputs), w.rows if transposed else w.columns
    first_tile, first_output = item // ranges * plan.tiles, item % ranges * plan.outputs
    last_tile = min(first_tile + plan.tiles, tile_count(x, real)) - 1
    outputs = min(plan.outputs, y.features - first_output)
    for tile in range(first_tile, last_tile + 1):
        clear(_sums_of(memory, plan, tile, real), (outputs + DENSE_OUTPUTS) * tile_width(x, tile, real))

    for first in range(0, all_inputs, plan.inputs):
        inputs = min(plan.inputs, all_inputs - first)
        top, height = (first, inputs) if transposed else (first_output, outputs)
        span = span_of(w, first_output, outputs) if transposed else span_of(w, first, inputs)
        with_constant_format(fill_block, (block, w, top, height, span), w.format, real)
        for tile in range(first_tile, last_tile + 1):
            sums, width = _sums_of(memory, plan, tile, real), tile_width(x, tile, real)
            skips = width >= plan.skips_from * lanes_of(real)
            for k in range(0, inputs, plan.depth):
                w_panel = _weight_panel(memory, plan, outputs, inputs, k, transposed, real)
                # Only the last tile can be narrower, so if any tile skips, the first does.
                if skips and tile == first_tile and transposed:
                    transpose_masks(w_panel.masks, words, plan.words_pitch, outputs, k, w_panel.depth)
                elif skips and tile == first_tile:
                    cut_masks(w_panel.masks, words, plan.words_pitch, outputs, k, w_panel.depth)
                following = tile, first + k + w_panel.depth
                if k + w_panel.depth == inputs:
                    following = (tile + 1, first) if tile < last_tile else (first_tile, first + inputs)
                add_product(sums, w_panel, panel_of(x, tile, first + k, *following, real), width, skips, real)

    wrapper, wrapped = read_record(Wrapper, rest + _PLAN_FIELDS, 0), pointer(memory + plan.wrapped_at, real)
    for tile in range(first_tile, last_tile + 1):
        sums, width = _sums_of(memory, plan, tile, real), tile_width(x, tile, real)
        if wrapper.side:
            wrap_tile(
                wrapped, sums, width, (first_output, outputs), wrapper, left, pointer(staging, real), real
            )
            sums = wrapped
        store_tile(part_of(y, tile, first_output, outputs, real), sums, width, pointer(staging, real), real)
