"""The CUDA back end: launchers for the kernels in ``kernels_cu``."""

from .ks_chain import ks_matmul, ks_matmul_grad

__all__ = ["ks_matmul", "ks_matmul_grad"]
