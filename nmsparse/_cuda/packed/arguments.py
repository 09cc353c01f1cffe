"""The host side of packed.cuh."""

import numpy as np

from ..._core.scheme import Scheme
from ..runtime.driver import ceil_div

STRIPE_THREADS, STRIPE_HEIGHT = 256, 8

_PATTERN = np.dtype([("columns", "i8"), ("n", "i4"), ("m", "i4")])


def pattern(columns: int, scheme: Scheme) -> np.void:
    """Return the kernels' ``Pattern``."""
    return np.void((columns, scheme.n, scheme.m), _PATTERN)


def stripes(rows: int, across: int, height: int = STRIPE_HEIGHT) -> tuple[int, int]:
    """Return the grid and the threads that give each thread a ``Stripe``."""
    return ceil_div(ceil_div(rows, height) * across, STRIPE_THREADS), STRIPE_THREADS


def converting(source: np.dtype, target: np.dtype) -> tuple[np.dtype, np.dtype]:
    """Return the types of a kernel that moves entries. A plain copy needs only their bits."""
    word = np.dtype(f"u{source.itemsize}")
    return (word, word) if source == target else (source, target)
