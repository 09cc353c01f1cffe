"""The launcher of tsenor.cu."""

import numpy as np

from .. import runtime
from ..runtime import Array
from .teams import launch_checked, team_grid


def tsenor_mask(
    w: Array, n: int, m: int, out: Array, check_finite: bool, tau: float, iterations: int
) -> int | None:
    """Write the masks of ``w``, or its plans if ``out`` is float32; return its first non-finite index."""
    kernel = runtime.kernel("tsenor.cu", "tsenor", w.dtype, n, m, out.dtype)
    return launch_checked(
        kernel, team_grid(w, m), w, out, check_finite, np.float32(tau), np.int32(iterations)
    )


tsenor_plan = tsenor_mask
