"""Launchers for the kernels in ``kernels_cu``. ``nmsparse._cpu`` has the same functions."""

from .exact import exact_mask
from .greedy import greedy_mask
from .ks_chain import ks_matmul, ks_matmul_grad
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
