"""Pruning weights to N:M patterns: one layer, or a loaded language model."""

from typing import TYPE_CHECKING

from .._lazy import on_request
from .layer import prune_layer

if TYPE_CHECKING:
    from .._models.in_place import prune_model

__all__ = ["prune_layer", "prune_model"]

__getattr__, __dir__ = on_request(__name__, {".._models.in_place": ["prune_model"]})
