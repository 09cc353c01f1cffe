"""The kernels as PyTorch operators."""
