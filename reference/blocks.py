"""Cutting a matrix into the M×M blocks that a transposable mask treats as separate problems."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


def map_blocks(
    solve: Callable[[np.ndarray], np.ndarray], w: ArrayLike, m: int, dtype: DTypeLike = bool
) -> np.ndarray:
    """Apply ``solve`` to each block of |w| over the last two axes, divided by its maximum.

    A block that the edge cuts is padded with zeros, solved and cropped.
    """
    scores = np.abs(np.asarray(w).astype(np.float64))
    *batch, rows, columns = scores.shape
    result = np.zeros(scores.shape, dtype)
    for *matrix, i, j in np.ndindex(*batch, -(-rows // m), -(-columns // m)):
        where = (*matrix, slice(i * m, (i + 1) * m), slice(j * m, (j + 1) * m))
        height, width = scores[where].shape
        block = np.zeros((m, m))
        block[:height, :width] = scores[where] / (scores[where].max() or 1.0)
        result[where] = solve(block)[:height, :width]
    return result
