"""The launcher of greedy.cu."""

import functools

from .. import runtime
from ..plans import PLANS_KEPT, Launch, Layout, layout
from ..runtime import Array
from .teams import by_teams, launch_checked


def greedy_mask(w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None:
    """Write the greedy masks of ``w``; return the flat index of its first non-finite entry."""
    return launch_checked(_plan(layout(w), n, m), w, mask, check_finite)


@functools.lru_cache(PLANS_KEPT)
def _plan(w: Layout, n: int, m: int) -> Launch:
    return by_teams(runtime.kernel("greedy.cu", "greedy", w.dtype, n, m), w, m)
