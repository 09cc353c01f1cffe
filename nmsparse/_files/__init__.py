"""Files that need no optional library: one matrix as ``.npz``, and writing any file whole or not at all."""
