"""The number that a layer's state dict has under ``weight``, which says what its other tensors mean.

A dense layer fails on its shape, and another of ours on its value. It is a scalar because
``torch.distributed.checkpoint`` broadcasts no other tensor that is neither a parameter nor a buffer.
"""

from typing import Any

import torch
from torch import Tensor

# State dicts hold these numbers, so add new kinds at the end.
PACKED, MASKED, CHAIN, MASKED_CHAIN, WRAPPED = 1, 2, 3, 4, 5
_DESCRIPTIONS = {
    PACKED: "a packed {}:{} layer",
    MASKED: "a masked layer",
    CHAIN: "a chain of {} factors",
    MASKED_CHAIN: "a chain of {} masked factors",
    WRAPPED: "a wrapped {}:{} layer",
}


def encode(kind: int, first: int = 0, second: int = 0) -> int:
    return kind * 10_000 + first * 100 + second


def describe(signature: int) -> str:
    kind, settings = divmod(signature, 10_000)
    return _DESCRIPTIONS.get(kind, "an unknown kind of layer").format(*divmod(settings, 100))


def describe_stored(stored: Tensor) -> str:
    if stored.ndim:
        return f"a matrix of shape {tuple(stored.shape)}"
    return "another kind of layer" if stored.is_floating_point() else describe(int(stored))


def matches(stored: Any, signature: int) -> bool:
    """Whether a state dict's ``weight`` is this one, even if averaged with its like or cast to 16 bits."""
    if not isinstance(stored, Tensor) or stored.ndim:
        return False
    halves = (torch.float16, torch.bfloat16) if stored.is_floating_point() else ()
    rounded = [torch.tensor(signature, dtype=dtype, device="cpu").item() for dtype in halves]
    return round(stored.item()) in (signature, *rounded)
