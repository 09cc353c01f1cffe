"""Fitting pruned weights to the dense model: Gram matrices, the two streams, and distillation."""
