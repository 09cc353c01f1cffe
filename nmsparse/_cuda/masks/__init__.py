"""Launchers of the mask kernels."""
