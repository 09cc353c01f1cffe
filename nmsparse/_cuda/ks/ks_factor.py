"""The product with one Kronecker-sparse factor: which kernel runs."""

from ..._core.arrays import Layout, Routine
from ..runtime.driver import Array
from ..runtime.launches import on_arrays, run
from . import ks_cublas, ks_forward, ks_small


def multiply(x: Array, w: Array, y: Array) -> None:
    """Overwrite y with x Kᵀ."""
    run(plan, x, w, y)


def plan(x: Layout, w: Layout, y: Layout) -> Routine:
    """Plan what ``multiply`` does."""
    if ks_small.suits(w):
        return ks_small.plan(x, w, y)
    return on_arrays(_by_cublas, x, w, y) if ks_cublas.suits(x, w, y) else ks_forward.plan(x, w, y)


def _by_cublas(x: Array, w: Array, y: Array) -> None:
    if not ks_cublas.try_multiply(x, w, y):
        ks_forward.multiply(x, w, y)
