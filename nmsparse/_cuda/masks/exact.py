"""The launcher of exact.cu, and of exact4.cu for M = 4."""

from .. import runtime
from ..runtime import Array, ceil_div
from .teams import count_patches, has_vectors, launch_checked, team_grid

_EXACT4_THREADS = 128


def exact_mask(w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None:
    """Write the best masks of ``w``; return the flat index of its first non-finite entry."""
    if m == 4:
        in_vectors = has_vectors(w, 2, 4) and w.shape[1] % 4 == 0
        kernel = runtime.kernel("exact4.cu", "exact4", w.dtype, n, in_vectors)
        grid = ceil_div(count_patches(w, 4, 4), _EXACT4_THREADS), _EXACT4_THREADS
    else:
        kernel, grid = runtime.kernel("exact.cu", "exact", w.dtype, n, m), team_grid(w, m)
    return launch_checked(kernel, grid, w, mask, check_finite)


def signed_mask(scores: Array, n: int, m: int, mask: Array) -> None:
    """Write the best masks of float32 scores in [-1, 1]."""
    kernel = runtime.kernel("exact.cu", "exact", scores.dtype, n, m, True)
    launch_checked(kernel, team_grid(scores, m), scores, mask, check_finite=False)
