"""Pruning a model on data. `pipeline` is the driver; start there."""
