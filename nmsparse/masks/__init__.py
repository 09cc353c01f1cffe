"""N:M masks. N is the number of weights kept of every M, and a weight's score is its magnitude."""

from .solvers import apply_mask, is_transposable, nm_mask, transposable_mask, tsenor, tsenor_plan

__all__ = ["apply_mask", "is_transposable", "nm_mask", "transposable_mask", "tsenor", "tsenor_plan"]
