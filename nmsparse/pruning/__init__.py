"""Pruning weights to N:M patterns: one layer, or a loaded language model."""

from .layer import prune_layer
from .model import prune_model

__all__ = ["prune_layer", "prune_model"]
