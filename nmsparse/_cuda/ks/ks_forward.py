"""Launcher of ks_forward.cu: one factor, in tiles."""

import functools

import numpy as np

from ..._core.arrays import Routine
from ..runtime import driver
from ..runtime.driver import Array, ceil_div
from ..runtime.launches import PLANS_KEPT, Launch, Layout, best_splits, layout, on_arrays, run, wave
from . import ks_tiling
from .ks_operands import Tile, as_stack, block_threads, schedule
from .ks_tiling import Tiling

START_TILES = 2  # filling and draining a block's pipeline takes about as long as this many tiles
MAX_STEPS = 1 << 20  # keeps a block's row and step counts within 32 bits
MAX_GATHERED_WEIGHTS = 64 * 64


def multiply(x: Array, w: Array, y: Array, tiling: Tiling | None = None) -> None:
    """Overwrite y with x Kᵀ. A ``tiling`` overrides the rule's choice, for tuning."""
    run(functools.partial(plan, tiling=tiling), x, w, y)


def plan(x: Layout, w: Layout, y: Layout, tiling: Tiling | None = None) -> Routine:
    """Plan what ``multiply`` does."""
    _, b, c, d = w.shape
    if not (x.batch_inner and y.batch_inner and d > 1 and b * c > MAX_GATHERED_WEIGHTS):
        return _plan(x, w, y, driver.limits(), tiling).routine(x, w, y)

    def by_channels(x: Array, w: Array, y: Array) -> None:
        """A block wants one channel, which is every d-th weight. The copy lives for this call only."""
        w = driver.contiguous_copy(w.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
        _plan(layout(x), layout(w), layout(y), driver.limits(), tiling).launch(x, w, y)

    return on_arrays(by_channels, x, w, y)


@functools.lru_cache(PLANS_KEPT)
def _plan(x: Layout, w: Layout, y: Layout, limits: driver.Limits, tiling: Tiling | None) -> Launch:
    _, b, c, d = w.shape
    channels = ks_tiling.tile_channels(w.dtype, d, x.batch_inner and y.batch_inner)
    tilings = [tiling] if tiling else ks_tiling.forward(w.dtype, b, c, channels)
    for launch in (_plan_with(each, x, w, y, limits) for each in tilings):
        if launch.shared <= limits.shared_per_block:
            return launch
    raise ValueError(
        f"no tiling of pattern {w.shape} fits in {limits.shared_per_block} bytes of shared memory"
    )


def _plan_with(tiling: Tiling, x: Layout, w: Layout, y: Layout, limits: driver.Limits) -> Launch:
    a, b, c, d = w.shape
    rows, columns, channels, depth, stages, resident = tiling
    # With one channel, each array's tile can lie as the array does.
    x_tile = Tile(w.dtype, rows, depth, channels, channels == 1 and x.batch_inner)
    w_tile = Tile(w.dtype, columns, depth, channels, abs(w.strides[1]) < abs(w.strides[2]))
    y_tile = Tile(w.dtype, rows, columns, channels, channels == 1 and y.batch_inner)
    subtile = ks_tiling.subtile(w.dtype, rows, columns, channels)
    threads = block_threads(subtile.threads, x_tile, w_tile, y_tile)

    row_tiles, column_tiles, depth_tiles = (
        ceil_div(x.shape[0], rows),
        ceil_div(b, columns),
        ceil_div(c, depth),
    )
    if resident:
        shared = stages * x_tile.bytes + depth_tiles * w_tile.bytes + y_tile.bytes
        # A block pays once for its weights, so it takes as many tiles as still fill the card.
        start_cost = START_TILES + ceil_div(columns * c, rows * (c + columns))
        stacks = a * ceil_div(d, channels) * column_tiles
        runs = best_splits(row_tiles, stacks, wave(limits, threads, shared), start_cost)
        runs = ceil_div(row_tiles, min(ceil_div(row_tiles, runs), ceil_div(MAX_STEPS, depth_tiles)))
    else:
        shared = max(stages * (x_tile.bytes + w_tile.bytes), y_tile.bytes)
        runs = row_tiles
    order, blocks = schedule(a, d, channels, runs, column_tiles)

    types = map(str, (x_tile, w_tile, y_tile, subtile))
    views = x_tile.view(as_stack(x, a, d)), w_tile.view(w), y_tile.view(as_stack(y, a, d))
    scalars = order, np.int32(ceil_div(row_tiles, runs) * rows), np.bool_(resident)
    kernel = driver.kernel("ks_forward.cu", "ks_forward", *types, threads, stages)
    return Launch(kernel, blocks, threads, shared, views, scalars)
