"""Kronecker-sparse products and their gradients."""
