"""Wanda (Sun, Liu, Bair, Kolter 2023, arXiv:2306.11695): weight times the norm of its input."""

from types import ModuleType

from .._core.arrays import Array


def wanda_scores(xp: ModuleType, w: Array, gram: Array) -> Array:
    """Wanda ranks within a row. Rows compete in a transposable block, so each is divided by its mean."""
    scores = xp.abs(w) * xp.sqrt(xp.maximum(xp.diagonal(gram), 0))
    return scores / xp.maximum(scores.mean(axis=1, keepdims=True), xp.finfo(scores.dtype).tiny)
