"""The launcher of nm.cu."""

from . import runtime
from .blocks import count_patches, is_packed, launch_checked
from .runtime import Array, ceil_div

_THREADS = 128


def nm_mask(w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None:
    """Keep the n largest of every m along axis 1; return the flat index of the first non-finite entry."""
    kernel = runtime.kernel("nm.cu", "nm", w.dtype, n, m, w.shape[2] == 1 and is_packed(w, 1, m))
    return launch_checked(
        kernel, (ceil_div(count_patches(w, m, 1), _THREADS), _THREADS), w, mask, check_finite
    )
