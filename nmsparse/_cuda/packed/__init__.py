"""Launchers for packed N:M matrices."""

from .bitmap import nm_check
from .pack import nm_pack
from .product import nm_matmul, nm_weight_grad
from .unpack import nm_unpack

__all__ = ["nm_check", "nm_matmul", "nm_pack", "nm_unpack", "nm_weight_grad"]
