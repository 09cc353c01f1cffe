"""The launcher of nm.cu."""

from .. import runtime
from ..runtime import Array, ceil_div
from .teams import count_patches, has_vectors, launch_checked

_THREADS = 128


def nm_mask(w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None:
    """Keep the n largest of every m along axis 1; return the flat index of the first non-finite entry."""
    kernel = runtime.kernel("nm.cu", "nm", w.dtype, n, m, w.shape[2] == 1 and has_vectors(w, 1, m))
    return launch_checked(
        kernel, (ceil_div(count_patches(w, m, 1), _THREADS), _THREADS), w, mask, check_finite
    )
