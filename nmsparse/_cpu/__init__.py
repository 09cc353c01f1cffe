"""Numba kernels for host memory. ``nmsparse._cuda`` has the same functions with the same signatures."""

from .exact import exact_mask
from .greedy import greedy_mask
from .ks import ks_matmul, ks_matmul_grad
from .nm import nm_mask
from .pattern import apply_mask, is_transposable
from .tsenor import tsenor_mask, tsenor_plan

__all__ = [
    "apply_mask",
    "exact_mask",
    "greedy_mask",
    "is_transposable",
    "ks_matmul",
    "ks_matmul_grad",
    "nm_mask",
    "tsenor_mask",
    "tsenor_plan",
]
