"""Launchers for packed N:M matrices."""

from .bitmap import nm_check
from .pack import nm_pack
from .product import plan_nm_matmul, plan_nm_weight_grad
from .unpack import nm_unpack

__all__ = ["nm_check", "nm_pack", "nm_unpack", "plan_nm_matmul", "plan_nm_weight_grad"]
