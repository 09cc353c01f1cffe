"""The best transposable mask, as an assignment problem."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from .blocks import map_blocks


def optimal_mask(
    w: ArrayLike, n: int, m: int, *, signed: bool = False, within: ArrayLike | None = None
) -> np.ndarray:
    """The mask with n cells in each row and column of every block that keeps the largest sum of |w|."""
    return map_blocks(lambda scores: optimal_block(scores, n), w, m, signed=signed, within=within)


def optimal_block(scores: np.ndarray, n: int) -> np.ndarray:
    """Assign each cell to one of its row's n keep slots, or to one of its column's m - n drop slots.

    Matching n copies of each row with n copies of each column would be wrong: it can pick a cell twice.
    """
    m = len(scores)
    row, column = np.divmod(np.arange(m * m), m)
    keep = np.where(row[:, None] == np.repeat(np.arange(m), n), scores.reshape(-1, 1), -np.inf)
    drop = np.where(column[:, None] == np.repeat(np.arange(m), m - n), 0.0, -np.inf)
    _, slot = linear_sum_assignment(np.hstack([keep, drop]), maximize=True)
    return np.reshape(slot < m * n, (m, m))


def or_optimal(solve: Callable[[np.ndarray], np.ndarray], n: int) -> Callable[[np.ndarray], np.ndarray]:
    """An approximate solver sees barred cells as zeros. If it keeps one, the optimum takes its place."""

    def solve_within(scores: np.ndarray) -> np.ndarray:
        kept = solve(np.maximum(scores, 0))
        return optimal_block(scores, n) if (scores[kept] < 0).any() else kept

    return solve_within
