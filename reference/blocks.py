"""Cutting a matrix into the M×M blocks that a transposable mask treats as separate problems."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


def map_blocks(
    solve: Callable[[np.ndarray], np.ndarray],
    w: ArrayLike,
    m: int,
    dtype: DTypeLike = bool,
    *,
    signed: bool = False,
    within: ArrayLike | None = None,
) -> np.ndarray:
    """Apply ``solve`` to each block of |w| over the last two axes, divided by its maximum.

    With ``signed``, the scores are w less the block's minimum. Cells outside ``within`` are barred, with a
    score of -inf. A block that the edge cuts is padded with zeros, solved and cropped.
    """
    values = np.asarray(w).astype(np.float64)
    allowed = np.ones(values.shape, bool) if within is None else np.asarray(within)
    *batch, rows, columns = values.shape
    result = np.zeros(values.shape, dtype)
    for *matrix, i, j in np.ndindex(*batch, -(-rows // m), -(-columns // m)):
        where = (*matrix, slice(i * m, (i + 1) * m), slice(j * m, (j + 1) * m))
        height, width = values[where].shape
        scores = values[where][allowed[where]]
        scores = scores - scores.min(initial=np.inf) if signed else np.abs(scores)
        block = np.zeros((m, m))
        block[:height, :width] = -np.inf
        block[:height, :width][allowed[where]] = scores / (scores.max(initial=0) or 1.0)
        result[where] = solve(block)[:height, :width]
        if result[where][~allowed[where]].any():
            raise ValueError(f"within holds no full mask in the block {(*matrix, i, j)}")
    return result
