"""Packed N:M matrices: packing, unpacking, and the products with W, with Wᵀ and for dw."""

from .convert import nm_check, nm_pack, nm_unpack
from .gradient import nm_weight_grad
from .product import nm_matmul

__all__ = ["nm_check", "nm_matmul", "nm_pack", "nm_unpack", "nm_weight_grad"]
