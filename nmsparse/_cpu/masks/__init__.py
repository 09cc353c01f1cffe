"""The mask solvers, and applying and checking a pattern."""
