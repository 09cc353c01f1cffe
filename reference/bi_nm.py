"""Ordinary N:M masks, and Bi-NM: the baseline that uses one for each direction."""

import numpy as np
from numpy.typing import ArrayLike


def nm_mask(
    w: ArrayLike, n: int, m: int, *, axis: int = -1, signed: bool = False, within: ArrayLike | None = None
) -> np.ndarray:
    """Keep the n largest |w| of every m along ``axis``; of equal ones, the first.

    With ``signed``, keep the largest w. Entries outside ``within`` are never kept.
    """
    values = np.asarray(w).astype(np.float64)
    scores = np.where(True if within is None else within, values if signed else np.abs(values), -np.inf)
    scores = np.moveaxis(scores, axis, -1)
    kept = np.zeros(scores.shape, bool)
    for start in range(0, scores.shape[-1], m):
        group = np.s_[..., start : start + m]
        best = np.argsort(-scores[group], axis=-1, kind="stable")[..., :n]
        np.put_along_axis(kept[group], best, True, axis=-1)
    return np.moveaxis(kept & (scores > -np.inf), -1, axis)


def bi_nm_masks(w: ArrayLike, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
    """A row-wise mask for the forward product, and a column-wise subset of it for the backward one."""
    forward = nm_mask(w, n, m, axis=-1)
    backward = forward & nm_mask(np.where(forward, np.asarray(w).astype(np.float64), 0.0), n, m, axis=-2)
    return forward, backward
