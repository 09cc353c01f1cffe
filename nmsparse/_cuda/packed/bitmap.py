"""The launchers of bitmap.cu."""

import numpy as np

from ..._core.packed_operand import Packed
from ..runtime import driver
from ..runtime.driver import WARP, Array, ceil_div
from ..runtime.launches import layout, strided
from .arguments import pattern, stripes


def mark_kept(w: Array, mask: Array | None, bitmap: Array, lost: Array) -> None:
    """Fill the bitmap from the mask or the nonzeros, and set the flag ``lost`` if a nonzero is left out."""
    rows, columns = w.shape
    views = [strided(layout(array)) for array in (w, w if mask is None else mask, bitmap)]
    kernel = driver.kernel("bitmap.cu", "mark_kept", np.dtype(f"u{w.itemsize}"))
    args = w, views[0], mask, views[1], bitmap, views[2], lost
    driver.launch(kernel, *stripes(rows, ceil_div(columns, WARP) * WARP), args)


def nm_check(packed: Packed) -> bool:
    """Whether trailing bits are zero and no group, of a column too if transposable, has more than n."""
    _, bitmap, columns, scheme = packed
    broken = driver.flag(np.uint32)
    args = bitmap, strided(layout(bitmap)), broken, pattern(columns, scheme), np.bool_(scheme.transposable)
    driver.launch(
        driver.kernel("bitmap.cu", "check_bitmap"), *stripes(len(bitmap), bitmap.shape[1], scheme.m), args
    )
    return not driver.read(broken)
