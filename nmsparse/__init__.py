"""Structured sparsity for training and inference: transposable N:M masks and Kronecker-sparse products."""

import importlib
from types import ModuleType

from .kronecker import KSChain, butterfly_patterns, factorize, ks_matmul, ks_matmul_grad, monarch_patterns
from .masks import apply_mask, is_transposable, nm_mask, transposable_mask, tsenor, tsenor_plan
from .pruning import prune_layer, prune_model

__version__ = "0.1.0"

__all__ = [
    "KSChain",
    "apply_mask",
    "butterfly_patterns",
    "factorize",
    "is_transposable",
    "ks_matmul",
    "ks_matmul_grad",
    "monarch_patterns",
    "nm_mask",
    "prune_layer",
    "prune_model",
    "transposable_mask",
    "tsenor",
    "tsenor_plan",
]

_ON_REQUEST = ("jax", "reference", "torch")


def __getattr__(name: str) -> ModuleType:
    if name in _ON_REQUEST:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
