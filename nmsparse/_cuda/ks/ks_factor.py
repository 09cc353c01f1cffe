"""The product with one Kronecker-sparse factor: which kernel runs."""

from ..runtime import Array
from . import ks_cublas, ks_forward, ks_small


def multiply(x: Array, w: Array, y: Array) -> None:
    """Overwrite y with x Kᵀ."""
    if ks_small.suits(w):
        ks_small.multiply(x, w, y)
    elif not (ks_cublas.suits(x, w, y) and ks_cublas.try_multiply(x, w, y)):
        ks_forward.multiply(x, w, y)
