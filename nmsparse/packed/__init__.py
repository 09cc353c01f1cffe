"""Packed N:M matrices: one compact copy that serves the products with W and with Wᵀ."""

from .matrix import NMMatrix, nm_matmul, nm_matmul_grad, pack

__all__ = ["NMMatrix", "nm_matmul", "nm_matmul_grad", "pack"]
