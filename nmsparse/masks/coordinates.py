"""Checking the pattern of a SciPy sparse array from its coordinates, since it may be too large to expand."""

from typing import Any

import numpy as np


def fullest_group(a: Any, m: int) -> int:
    """The most nonzeros in a group of m along either of the last two axes."""
    entries = a.tocoo(copy=True)
    entries.sum_duplicates()
    entries.eliminate_zeros()
    fullest = 0
    for axis in range(entries.ndim)[-2:]:
        groups = [index // m if k == axis else index for k, index in enumerate(entries.coords)]
        counts = np.unique(np.ravel_multi_index(groups, entries.shape), return_counts=True)[1]
        fullest = max(fullest, int(counts.max(initial=0)))
    return fullest
