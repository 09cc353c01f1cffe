"""Transposable 2:4 with shared loads: each load of x feeds two multiply-adds, where otherwise it feeds one.

In a full 4×4 block the columns fall into two pairs, each of which has a weight in all four rows. There are
three kinds of pair: rows 01|23, 02|13 and 03|12. So four rows of W become three lists, and each list is a
loop with no branch on the data and with its sums in registers. Zero weights fill a pair that lacks some.
Other patterns have no such lists, and lose more to mispredicted branches than shared loads save.
"""

from collections.abc import Sequence
from typing import Any

from numba import float32, int32

from ..._core.arrays import Layout, Routine
from ..._core.packed_operand import Packed
from ..runtime.jit import inline, noinline
from ..runtime.processor import LINE_BYTES
from ..runtime.simd import clear, local, lowest_bit, multiply_add, pointer, prefetch, store, unroll
from .batch_tiles import Panel, panel_of, tile_length
from .registers import MOST_LANES, copy_registers, load_registers
from .tiled_matmul import Blocking, Item, block_kernel, fill_masks, plan_blocks, sums_of, weight_panel

# Four rows of sums, a feature and a weight fill AVX2's 16 registers.
_REGISTERS = 3
_WIDTH, _SUMS = _REGISTERS * MOST_LANES, 4 * _REGISTERS
# A tile's part of a block stays in the first-level cache, and an item's sums in the second.
_OUTPUTS, _INPUTS, _MOST_TILES = 128, 192, 22
# A list starts with its length. A column in it is three words: its feature's offset, and its two weights.
_COLUMN, _PAIR = 3, 6
# Under a damaged bitmap, a column can bring a pair to each of its four rows' three lists.
_LIST_BYTES = 3 * _PAIR + 3
_PREFETCHES = -(-_INPUTS * _WIDTH * 4 * 4 // (_OUTPUTS * LINE_BYTES))


def plan_paired(
    x: Layout, packed: Packed, y: Layout, transposed: bool, factors: Sequence[Layout] = ()
) -> Routine:
    """As ``plan_tiled``, for sums in float32."""
    tiles = -(-x.shape[0] // tile_length(4, _REGISTERS))
    each = -(-tiles // -(-tiles // _MOST_TILES))
    blocking = Blocking(_multiply_pairs, _OUTPUTS, _INPUTS, _REGISTERS, each, _LIST_BYTES)
    return plan_blocks(blocking, x, packed, y, transposed, factors)


@inline
def _put_column(entry: Any, columns: int, upper: Any, lower: Any, stride: int, first: int) -> int:
    """Write the lowest of a bit set of columns, or else zeros. Give the columns that are left."""
    k = lowest_bit(columns) & 63
    pointer(entry, int32)[0] = (first + k) * _WIDTH
    above, below = upper[k * stride], lower[k * stride]
    entry[1], entry[2] = (above, below) if columns else (float32(0), float32(0))
    return columns & (columns - 1)


@noinline
def _sort_columns(item: Item, inputs: int, real: Any) -> None:
    """Write the lists of the block in scratch memory, one after another."""
    entry, depth = pointer(item.memory + item.plan.lists_at, real), item.plan.depth
    for k in range(0, inputs, depth):
        w_panel = weight_panel(item, inputs, k, real)
        fill_masks(item, w_panel, k)
        clear(w_panel.masks + item.outputs, 3)
    for top in range(0, item.outputs, 4):
        for b in range(1, 4):  # Row 0 goes with row b, and row c with row d.
            c, d = 2 if b == 1 else 1, 2 if b == 3 else 3
            length, entry, count = pointer(entry, int32), entry + 1, 0
            for k in range(0, inputs, depth):
                _, _, weights, down, along, masks = weight_panel(item, inputs, k, real)
                masks, rows = masks + top, weights + top * down
                former, latter = masks[0] & masks[b], masks[c] & masks[d]
                if b == 1:  # These lists also take the columns that have one weight.
                    upper, lower = masks[0] | masks[1], masks[2] | masks[3]
                    former, latter = upper & ~lower, lower & ~upper
                while former | latter:
                    former = _put_column(entry, former, rows, rows + b * down, along, k)
                    latter = _put_column(entry + _COLUMN, latter, rows + c * down, rows + d * down, along, k)
                    entry, count = entry + _PAIR, count + 1
            length[0] = count


@inline
def _add_column(k: int, upper: Any, lower: Any, feature: Any, above: float, below: float) -> None:
    """For one of its registers."""
    at = k * MOST_LANES
    terms = load_registers(feature + at, 1)
    store(upper + at, multiply_add(terms, above, load_registers(upper + at, 1)))
    store(lower + at, multiply_add(terms, below, load_registers(lower + at, 1)))


@inline
def _add_list(entry: Any, features: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Add a list to the sums of its rows, ab|cd, and give the next list."""
    length = pointer(entry, int32)[0]
    for pair in range(length):
        former = entry + (1 + pair * _PAIR)
        latter = former + _COLUMN
        unroll(_REGISTERS, _add_column, (a, b, features + pointer(former, int32)[0], former[1], former[2]))
        unroll(_REGISTERS, _add_column, (c, d, features + pointer(latter, int32)[0], latter[1], latter[2]))
    return entry + (1 + length * _PAIR)


@noinline
def _add_lists(sums: Any, outputs: int, entry: Any, panel: Panel) -> None:
    """The micro-kernel: four rows at a time."""
    s0, following = local(float32, 4, _WIDTH), panel.following
    s1, s2, s3 = s0 + _WIDTH, s0 + 2 * _WIDTH, s0 + 3 * _WIDTH
    for top in range(0, outputs, 4):
        for _ in range(_PREFETCHES):
            prefetch(following)
            following = following + LINE_BYTES
        copy_registers(s0, sums + top * _WIDTH, _SUMS)
        entry = _add_list(entry, panel.features, s0, s1, s2, s3)
        entry = _add_list(entry, panel.features, s0, s2, s1, s3)
        entry = _add_list(entry, panel.features, s0, s3, s1, s2)
        copy_registers(sums + top * _WIDTH, s0, _SUMS)


@inline
def _add_pairs(item: Item, first: int, inputs: int, real: Any) -> None:
    _sort_columns(item, inputs, real)
    lists = pointer(item.memory + item.plan.lists_at, real)
    for tile in range(item.first_tile, item.last_tile + 1):
        following = (tile + 1, first) if tile < item.last_tile else (item.first_tile, first + inputs)
        _add_lists(
            sums_of(item, tile, real), item.outputs, lists, panel_of(item.x, tile, first, *following, real)
        )


_multiply_pairs = block_kernel(_add_pairs)
