"""A batch cut into tiles, in which the vectors run along the lanes of up to 8 registers.

One kept weight then costs 8 multiply-adds, and a dropped one costs nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint8

from ..._core.arrays import Layout, accumulator
from ..runtime.jit import helper, inline
from ..runtime.parallel import parallel_for, parallel_kernel
from ..runtime.processor import LINE_BYTES, REGISTER_BYTES
from ..runtime.records import address, as_row, read_record
from ..runtime.simd import Static, clear, local, pointer, prefetch
from ..runtime.tiles import Vectors, load_tile, staging_pitch
from .description import VECTOR_FIELDS, placed
from .registers import lanes_of
from .rows import bit_field
from .sizes import lay_out, round_up, vector_fields
from .wrapper_products import MAX_SIDE, NO_WRAPPER, Wrapper, staging_values, wrap_tile

TILE_REGISTERS = 8
TILE_BYTES = TILE_REGISTERS * REGISTER_BYTES
"""Of one feature in a whole tile of the usual width."""

TILES = 4
_CHUNK_BYTES = 8 << 20
_FEATURES_PER_ITEM = MAX_SIDE
_TWO, _FOUR, _SIX, _EIGHT = map(Static, (2, 4, 6, 8))


class Tiles(NamedTuple):
    """``batch`` vectors in tiles ``stride`` bytes apart. Of 8 ``registers``, the last may have 2, 4 or 6."""

    address: int
    batch: int
    registers: int
    stride: int


class Panel(NamedTuple):
    """A few features of a tile, and the address of those that come next."""

    features: Any
    following: Any


def tile_length(itemsize: int, registers: int = TILE_REGISTERS) -> int:
    """The vectors in a whole tile."""
    return registers * REGISTER_BYTES // itemsize


def panel_depth(m: int, most_bytes: int) -> int:
    """How many features of a tile to keep in the first-level cache; one word must have their bits.

    With whole groups, every output has the same number of terms, so the processor predicts its loop.
    """
    most = min(64, most_bytes // TILE_BYTES)
    return most // m * m or most


def chunks_of(batch: int, features: int, itemsize: int) -> list[range]:
    """Parts of a batch whose tiles take 8 MB; up to 32 MB, if that lets TILES of them share a pass over W."""
    tile = features * TILE_BYTES
    usual, most = _CHUNK_BYTES // (TILES * tile) * TILES, TILES * _CHUNK_BYTES // tile
    length = max(usual, min(TILES, most), 1) * tile_length(itemsize)
    return [range(batch)[first : first + length] for first in range(0, batch, length)]


def shortened(x: Layout, batch: int) -> Layout:
    """The layout of so many of the vectors."""
    return x._replace(shape=(batch, x.shape[1]))


def plan_tiles(
    x: Layout, wrapper: Wrapper = NO_WRAPPER, registers: int = TILE_REGISTERS
) -> Callable[..., tuple[int, np.ndarray]]:
    """A function that copies the x at an address into tiles, and gives their address and their memory.

    With a wrapper, it takes the address of that factor too, and the tiles hold the product.
    """
    real, (batch, features) = accumulator(x.dtype), x.shape
    unit = _unit_of.py_func(registers) * REGISTER_BYTES
    size = round_up(features, 8) * round_up(batch * real.itemsize, unit) + LINE_BYTES
    share = _FEATURES_PER_ITEM - _FEATURES_PER_ITEM % (wrapper.side or 1)
    staging = max(8 * staging_pitch.py_func(share), staging_values(wrapper)) * real.itemsize
    (_, unwrapped_at), memory = lay_out(staging, _FEATURES_PER_ITEM * TILE_BYTES if wrapper.side else 0)
    items = -(-batch // tile_length(real.itemsize, registers)) * -(-features // share)
    description = as_row(vector_fields(x), wrapper)
    cycles = batch * features * (1 + wrapper.side * real.itemsize / REGISTER_BYTES / 2)

    def cut(x_at: int, factor: int = 0) -> tuple[int, np.ndarray]:
        room = np.empty(size, np.uint8)
        tiles = round_up(address(room), LINE_BYTES)
        operands = address(description), (share, registers, unwrapped_at), x_at, factor, tiles, real
        parallel_for(_fill_tiles, operands, items, cycles, memory)
        return tiles, room

    return cut


def compile_tile_copy(real: np.dtype) -> None:
    """Compile the kernel of :func:`plan_tiles`, by a launch on no items."""
    parallel_for(_fill_tiles, (0, (0, 0, 0), 0, 0, 0, real), 0, 0, 0)


@inline
def tiles_of(x: Vectors, address: int, registers: int) -> Tiles:
    """The tiles of x, which lie at this address."""
    return Tiles(address, x.batch, registers, (x.features + 7) // 8 * 8 * registers * REGISTER_BYTES)


@inline
def tile_count(tiles: Tiles, real: Any) -> int:
    """How many tiles there are."""
    return -(-tiles.batch // (tiles.registers * lanes_of(real)))


@inline
def _unit_of(registers: int) -> int:
    """The last tile has a multiple of so many registers."""
    return 2 if registers == TILE_REGISTERS else registers


@inline
def tile_width(tiles: Tiles, tile: int, real: Any) -> int:
    """The values in a feature of this tile."""
    unit, length = _unit_of(tiles.registers) * lanes_of(real), tiles.registers * lanes_of(real)
    return length if (tile + 1) * length <= tiles.batch else -((tile * length - tiles.batch) // unit) * unit


@inline
def feature_of(tiles: Tiles, tile: int, feature: int, real: Any) -> Any:
    """A pointer to a feature of a tile."""
    return pointer(tiles.address + tile * tiles.stride, real) + feature * tile_width(tiles, tile, real)


@inline
def panel_of(tiles: Tiles, tile: int, feature: int, next_tile: int, next_feature: int, real: Any) -> Panel:
    """The panel that starts at a feature of a tile, before the one that starts at another."""
    following = pointer(feature_of(tiles, next_tile, next_feature, real), uint8)
    return Panel(feature_of(tiles, tile, feature, real), following)


@inline
def prefetch_panel(panel: Panel, row: int) -> None:
    """Fetch a little more of the next panel with each row of W that meets this one."""
    prefetch(panel.following + 2 * row * LINE_BYTES)
    prefetch(panel.following + (2 * row + 1) * LINE_BYTES)


@inline
def part_of(x: Vectors, tiles: Tiles, tile: int, first: int, features: int, real: Any) -> Vectors:
    """At most so many features from ``first``, of the vectors in one tile."""
    length = tiles.registers * lanes_of(real)
    start = x.address + tile * length * x.vector_stride + first * x.feature_stride
    batch, features = min(length, x.batch - tile * length), min(features, x.features - first)
    return Vectors(start, x.format, x.itemsize, batch, features, x.vector_stride, x.feature_stride)


@helper
def cut_masks(masks: Any, words: Any, pitch: int, rows: int, first: int, depth: int) -> None:
    """From rows of bits ``pitch`` words apart, each row's bits for the panel that starts at ``first``."""
    for row in range(rows):
        masks[row] = bit_field(words + row * pitch, first, depth)


@inline
def with_constant_width(step: Any, operands: Any, width: int, real: Any) -> None:
    """Call ``step(*operands, registers, real)`` for a tile of this width."""
    registers = width // lanes_of(real)
    if registers == 8:
        step(*operands, _EIGHT, real)
    elif registers == 6:
        step(*operands, _SIX, real)
    elif registers == 4:
        step(*operands, _FOUR, real)
    else:
        step(*operands, _TWO, real)


@parallel_kernel
def _fill_tiles(
    item: int, memory: int, description: int, cuts: Any, x_at: int, factor: int, tiles_at: int, real: Any
) -> None:
    row, (share, registers, unwrapped_at) = pointer(description, int64), cuts
    x, wrapper = placed(read_record(Vectors, row, 0), 0, x_at), read_record(Wrapper, row + VECTOR_FIELDS, 0)
    tiles, staging = tiles_of(x, tiles_at, registers), pointer(memory, real)
    in_order = local(int64, 1, _FEATURES_PER_ITEM)
    for feature in range(_FEATURES_PER_ITEM):
        in_order[feature] = feature
    items_per_tile = -(-x.features // share)
    tile, first = item // items_per_tile, item % items_per_tile * share
    part, width = part_of(x, tiles, tile, first, share, real), tile_width(tiles, tile, real)
    target = feature_of(tiles, tile, first, real)
    copy = pointer(memory + unwrapped_at, real) if wrapper.side else target
    if part.batch < width:
        clear(copy, part.features * width)
    load_tile(copy, width, in_order, part, staging, real)
    if wrapper.side:
        wrap_tile(target, copy, width, (first, part.features), wrapper, factor, staging)
