"""Kronecker-sparse matrices: products, gradients, chains of factors, and factorisation."""

from .chain import KSChain
from .factorization import factorize
from .patterns import butterfly_patterns, monarch_patterns
from .product import ks_matmul, ks_matmul_grad

__all__ = ["KSChain", "butterfly_patterns", "factorize", "ks_matmul", "ks_matmul_grad", "monarch_patterns"]
