"""Launchers for packed N:M matrices."""
