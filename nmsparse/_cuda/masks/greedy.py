"""The launcher of greedy.cu."""

from .. import runtime
from ..runtime import Array
from .teams import launch_checked, team_grid


def greedy_mask(w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None:
    """Write the greedy masks of ``w``; return the flat index of its first non-finite entry."""
    kernel = runtime.kernel("greedy.cu", "greedy", w.dtype, n, m)
    return launch_checked(kernel, team_grid(w, m), w, mask, check_finite)
