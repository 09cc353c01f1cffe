"""Packed N:M matrices: packing, unpacking, and the products with W, with Wᵀ and for dw."""

from .convert import nm_check, nm_pack, nm_unpack
from .gradient import plan_nm_weight_grad
from .product import plan_nm_matmul

__all__ = ["nm_check", "nm_pack", "nm_unpack", "plan_nm_matmul", "plan_nm_weight_grad"]
