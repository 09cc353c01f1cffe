"""Greedy rounding, a 2-approximation, and the local search that fills what it leaves short."""

import itertools

import numpy as np
from numpy.typing import ArrayLike

from .blocks import map_blocks
from .optimal import or_optimal


def greedy_mask(
    w: ArrayLike,
    n: int,
    m: int,
    *,
    search_steps: int | None = None,
    signed: bool = False,
    within: ArrayLike | None = None,
) -> np.ndarray:
    """Round |w| greedily, then search locally. ``search_steps=0`` is the plain 2-approximation."""
    solve = or_optimal(lambda scores: local_search(round_greedily(scores, n), scores, n, search_steps), n)
    return map_blocks(solve, w, m, signed=signed, within=within)


def round_greedily(priority: np.ndarray, n: int) -> np.ndarray:
    """Take cells in falling order while their row and column have room; ties go diagonal by diagonal."""
    m = len(priority)
    kept = np.zeros((m, m), bool)
    for i, j in sorted(np.ndindex(m, m), key=lambda cell: (-priority[cell], (cell[1] - cell[0]) % m)):
        kept[i, j] = kept[i].sum() < n and kept[:, j].sum() < n
    return kept


def local_search(kept: np.ndarray, scores: np.ndarray, n: int, steps: int | None = None) -> np.ndarray:
    """Add one cell a step until the block is full.

    With ``steps``, stop as published instead: after that many, or when no swap gains. That can leave
    rows and columns with fewer than n cells.
    """
    for _ in itertools.count() if steps is None else range(steps):
        short_rows, short_columns = kept.sum(axis=1) < n, kept.sum(axis=0) < n
        if not short_rows.any():
            break
        i, j = short_rows.argmax(), short_columns.argmax()
        free = short_columns & ~kept[i]
        if free.any():
            kept[i, np.where(free, scores[i], -np.inf).argmax()] = True
            continue
        # Swap: add (i, q) and (p, j), drop (p, q).
        allowed = kept & ~kept[:, [j]] & ~kept[[i], :]
        gain = np.where(allowed, scores[[i], :] + scores[:, [j]] - scores, -np.inf)
        q, p = divmod(gain.T.argmax(), len(gain))
        if steps is not None and gain[p, q] <= 0:
            break
        kept[i, q], kept[p, j], kept[p, q] = True, True, False
    return kept
