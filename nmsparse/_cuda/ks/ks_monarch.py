"""Launcher of ks_monarch.cu: both factors of a Monarch matrix at once, where that moves fewer bytes."""

import functools

from ..._core.arrays import Routine
from ..runtime import driver
from ..runtime.driver import ceil_div
from ..runtime.launches import PLANS_KEPT, Launch, Layout
from . import ks_tiling
from .ks_operands import Tile, as_stack, block_threads

CHANNELS = 16
ROWS = (64, 32, 16)
MAX_SUMS = 16_384
MAX_RIGHT_STAGES, LEFT_STAGES = 8, 2
L2_SPEEDUP = 1.6  # over DRAM; a cautious figure


def plan(x: Layout, left: Layout, right: Layout, y: Layout) -> Routine | None:
    """Plan to overwrite y with x (left right)ᵀ, or return None if two launches are better."""
    launch = _plan(x, left, right, y, driver.limits())
    return launch.routine(x, left, right, y) if launch else None


@functools.lru_cache(PLANS_KEPT)
def _plan(x: Layout, left: Layout, right: Layout, y: Layout, limits: driver.Limits) -> Launch | None:
    p, q, c, _ = right.shape
    b = left.shape[1]
    is_monarch = left.shape == (1, b, p, q) and right.shape[3] == 1
    # Without tensor cores these small products are bound by arithmetic, and bytes saved gain nothing.
    if not is_monarch or x.dtype.itemsize != 2 or x.batch_inner or y.batch_inner:
        return None
    if not all(ks_tiling.SIDES[0] // 2 < size <= ks_tiling.SIDES[-1] for size in (b, c, p, q)):
        return None
    for rows in ROWS:
        launch = _plan_with(rows, x, left, right, y, limits)
        if launch and _saves_time(rows, b, c, p, q):
            return launch
    return None


def _saves_time(rows: int, b: int, c: int, p: int, q: int) -> bool:
    """Compare elements moved for each row of the batch: all through L2 if fused, else all through DRAM.

    2048→2048 gains with the 32 rows that an H100 has room for, but not with an A100's 16.
    """
    ends = p * c + b * q
    return (ends + p * q * (b + c) / rows) / L2_SPEEDUP < ends + 2 * p * q


def _plan_with(
    rows: int, x: Layout, left: Layout, right: Layout, y: Layout, limits: driver.Limits
) -> Launch | None:
    dtype, (groups, channels, _, _) = x.dtype, right.shape
    b, p, q, c = map(ks_tiling.side, (left.shape[1], *right.shape[:3]))
    x_tile, right_tile = Tile(dtype, rows, c, 1), Tile(dtype, q, c, 1)
    z_tile, left_tile, y_tile = (Tile(dtype, *shape, CHANNELS) for shape in [(rows, p), (b, p), (rows, b)])

    z_bytes = q // CHANNELS * max(z_tile.bytes, y_tile.bytes)
    step_bytes, left_bytes = x_tile.bytes + right_tile.bytes, LEFT_STAGES * left_tile.bytes
    right_stages = min((limits.shared_per_block - z_bytes) // step_bytes, MAX_RIGHT_STAGES)
    if rows * b * CHANNELS > MAX_SUMS or right_stages < 3 or z_bytes + left_bytes > limits.shared_per_block:
        return None

    right_subtile = ks_tiling.subtile(dtype, rows, q, 1)
    left_subtile = ks_tiling.subtile(dtype, rows, b, CHANNELS)
    threads = block_threads(max(right_subtile.threads, left_subtile.threads), x_tile, left_tile, y_tile)
    types = map(str, (x_tile, right_tile, right_subtile, left_tile, left_subtile))
    views = (
        x_tile.view(as_stack(x, groups, 1)),
        left_tile.view(left),
        right_tile.view(right),
        y_tile.view(as_stack(y, 1, channels)),
    )
    kernel = driver.kernel("ks_monarch.cu", "ks_monarch", *types, threads, right_stages, LEFT_STAGES)
    shared = z_bytes + max(right_stages * step_bytes, left_bytes)
    return Launch(kernel, ceil_div(x.shape[0], rows), threads, shared, views)
