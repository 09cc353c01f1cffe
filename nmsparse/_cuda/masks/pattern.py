"""The launchers of pattern.cu."""

import numpy as np

from .. import runtime
from ..runtime import Array, ceil_div
from .teams import describe, has_vectors, team_grid

_APPLY_THREADS = 256


def apply_mask(w: Array, mask: Array, out: Array) -> None:
    """Copy the kept entries of ``w`` to the contiguous ``out``, and zero bits to the others."""
    word, count = np.dtype(f"u{w.itemsize}"), 16 // w.itemsize
    if not (has_vectors(w, 2, count) and has_vectors(mask, 2, count)):
        count = 1
    arguments = w.view(word), describe(w), mask.view(np.uint8), describe(mask), out.view(word)
    kernel = runtime.kernel("pattern.cu", "apply_mask", word, count)
    runtime.launch(kernel, ceil_div(w.size // count, _APPLY_THREADS), _APPLY_THREADS, arguments)


def is_transposable(a: Array, n: int, m: int) -> bool:
    """Whether no group of m, along either of the last two axes, has more than n nonzeros."""
    if abs(a.strides[1]) < abs(a.strides[2]):
        a = a.swapaxes(1, 2)
    broken = runtime.full(1, 0, np.uint32)
    kernel = runtime.kernel("pattern.cu", "is_transposable", a.dtype, m)
    runtime.launch(kernel, *team_grid(a, m), (a, describe(a), np.int32(n), broken))
    return not runtime.read(broken)
