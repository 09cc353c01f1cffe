"""The launcher of pack.cu."""

import functools

import numpy as np

from ..._core.packed_operand import Packed
from .. import runtime
from ..plans import PLANS_KEPT, Launch, Layout, layout, strided
from ..runtime import Array
from .bitmap import mark_kept
from .operands import converting, pattern, stripes


def nm_pack(w: Array, mask: Array | None, packed: Packed) -> bool:
    """Fill ``packed``, and say whether ``mask`` covers every nonzero of ``w``."""
    lost = runtime.flag(np.uint32)
    mark_kept(w, mask, packed.bitmap, lost)
    collect(w, packed)
    return mask is None or not runtime.read(lost)


def collect(dense: Array, packed: Packed) -> None:
    """Fill the values with the entries that the bitmap keeps, rounded to their dtype."""
    values, bitmap, _, (n, m, _) = packed
    _plan(layout(dense), layout(bitmap), layout(values), n, m).launch(dense, bitmap, values)


@functools.lru_cache(PLANS_KEPT)
def _plan(dense: Layout, bitmap: Layout, values: Layout, n: int, m: int) -> Launch:
    kernel = runtime.kernel("pack.cu", "pack", *converting(dense.dtype, values.dtype))
    views = strided(dense), strided(bitmap), strided(values)
    return Launch(kernel, *stripes(*values.shape), 0, views, (pattern(dense.shape[1], n, m),))
