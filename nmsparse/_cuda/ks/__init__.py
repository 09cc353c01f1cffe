"""Launchers of the Kronecker-sparse kernels."""
