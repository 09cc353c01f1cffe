"""SparseGPT (Frantar and Alistarh 2023, arXiv:2301.00774), followed by a refit on its support.

The paper pushes each removed weight onto all later columns through U, the upper Cholesky factor of
H^-1. Here each group of m columns pulls what it is owed through U^-1, which is `Problem.root`. The
values are the same, but H is never inverted and the whole matrix is never updated in place.
"""

from .._core.arrays import Array
from .problem import MaskOf, Problem

_BATCH_COLUMNS = 128


def sparsegpt(problem: Problem, m: int, mask_of: MaskOf, within: Array | None = None) -> tuple[Array, Array]:
    """Return the pruned weights and their mask."""
    xp, root = problem.xp, problem.root
    columns = xp.ascontiguousarray(problem.w.T)  # one row per input, so that a column is contiguous
    change = xp.empty_like(columns)  # W - P
    mask = xp.empty(columns.shape, dtype=bool)
    groups = xp.arange(len(root)).reshape(-1, m)
    u_blocks = xp.linalg.inv(root[groups[:, :, None], groups[:, None, :]])

    batch = _BATCH_COLUMNS // m * m
    for first in range(0, len(root), batch):
        owed = root[:first, first : first + batch].T @ change[:first]
        for start in range(first, first + len(owed), m):
            group, u = slice(start, start + m), u_blocks[start // m]
            pull = owed[start - first :][:m] + root[first:start, group].T @ change[first:start]
            current = columns[group] + u.T @ pull
            allowed = None if within is None else within[:, group]
            mask[group] = mask_of(xp.square(current.T / xp.diagonal(u)), within=allowed).T
            change[group] = columns[group] - _eliminate(current, mask[group], u / xp.diagonal(u)[:, None])

    del columns
    mask, pruned = xp.ascontiguousarray(mask.T), problem.w - change.T
    del change
    pruned *= mask
    return problem.refit(pruned, mask), mask


def _eliminate(current: Array, mask: Array, shares: Array) -> Array:
    """Go through one group column by column, each making up for the weights removed before it."""
    removed = current * ~mask
    for j in range(1, len(current)):
        current[j] -= shares[:j, j] @ removed[:j]
        removed[j] = current[j] * ~mask[j]
    return current - removed
