"""Launcher of ks_grad.cu: partial sums of one factor's dw, and its dx, in tiles."""

import functools
import itertools

import numpy as np

from ..runtime import driver, partial_sums
from ..runtime.driver import Array, ceil_div
from ..runtime.launches import PLANS_KEPT, Launch, Layout, best_splits, layout, wave
from . import ks_factor, ks_tiling
from .ks_operands import NO_VIEW, Tile, as_stack, block_threads, schedule, view
from .ks_tiling import Tiling

SPLIT_COST_ROWS = 256  # to start a block and store its sums takes about as long as this many rows


def gradients(x: Array, w: Array, dy: Array, dx: Array | None, tiling: Tiling | None = None) -> Array:
    """Return partial sums of dw, and overwrite dx if given. A ``tiling`` overrides the rule's choice."""
    dx_layout = None if dx is None else layout(dx)
    plan, splits, fused = _plan(layout(x), layout(w), layout(dy), dx_layout, driver.limits(), tiling)
    partials = partial_sums.empty(splits, w)
    plan.launch(x, dy, w, dx if fused else None, partials)
    if dx is not None and not fused:
        ks_factor.multiply(dy, w.transpose(0, 2, 1, 3), dx)
    return partials


@functools.lru_cache(PLANS_KEPT)
def _plan(
    x: Layout, w: Layout, dy: Layout, dx: Layout | None, limits: driver.Limits, tiling: Tiling | None
) -> tuple[Launch, int, bool]:
    _, b, c, d = w.shape
    batch_inner = x.batch_inner and dy.batch_inner
    shape = w.dtype, b, c, ks_tiling.tile_channels(w.dtype, d, batch_inner)
    tilings = itertools.chain(ks_tiling.both_grads(*shape) if dx else (), ks_tiling.weight_grad(*shape))
    for each in [tiling] if tiling else tilings:
        plan, splits = _plan_with(each, x, w, dy, dx if each.resident else None, batch_inner)
        if plan.shared <= limits.shared_per_block:
            return plan, splits, each.resident
    raise ValueError(
        f"no tiling of pattern {w.shape} fits in {limits.shared_per_block} bytes of shared memory"
    )


def _plan_with(
    tiling: Tiling, x: Layout, w: Layout, dy: Layout, dx: Layout | None, batch_inner: bool
) -> tuple[Launch, int]:
    a, b, c, d = w.shape
    rows, columns, channels, depth, stages, _ = tiling
    x_tile = Tile(w.dtype, depth, columns, channels, batch_inner)
    dy_tile = Tile(w.dtype, depth, rows, channels, batch_inner)
    w_tile = Tile(w.dtype, rows, columns, channels)
    dw_subtile = ks_tiling.subtile(w.dtype, rows, columns, channels)
    dx_subtile = ks_tiling.subtile(w.dtype, depth, columns, channels) if dx else None
    threads = block_threads(
        max(dw_subtile.threads, dx_subtile.threads if dx_subtile else 0), x_tile, dy_tile, w_tile
    )
    shared = stages * (x_tile.bytes + dy_tile.bytes) + (w_tile.bytes + x_tile.bytes if dx else 0)

    order, blocks = schedule(a, d, channels, ceil_div(b, rows), ceil_div(c, columns))
    batch = x.shape[0]
    splits = best_splits(batch, blocks, wave(partial_sums.CARD, threads, shared), SPLIT_COST_ROWS)
    rows_per_split = ceil_div(batch, splits * depth) * depth
    splits = ceil_div(batch, rows_per_split)

    types = map(str, (x_tile, dy_tile, dw_subtile, dx_subtile or "void"))
    views = (
        x_tile.view(as_stack(x, a, d)),
        dy_tile.view(as_stack(dy, a, d)),
        w_tile.view(w),
        x_tile.view(as_stack(dx, a, d)) if dx else NO_VIEW,
        view(w.fresh()),
    )
    scalars = np.int64(a * b * c * d), order, np.int64(rows_per_split)
    kernel = driver.kernel("ks_grad.cu", "ks_grad", *types, threads, stages)
    return Launch(kernel, (blocks, splits), threads, shared, views, scalars), splits
