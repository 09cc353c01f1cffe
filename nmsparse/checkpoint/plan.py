"""Deciding, from the headers alone, which tensors of a checkpoint are pruned and along which axes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._selection import NameFilter, is_expert
from .shards import FLOAT_DTYPES, Tensor
from .source import Checkpoint

MATRIX, STACK, CONVOLUTION = "matrix", "stack", "convolution"

# A 3-D tensor whose name does not tell is a convolution if its last axis is at most this long.
_LONGEST_UNNAMED_KERNEL = 31


@dataclass
class Plan:
    """The layout of each tensor to prune, and the reason for leaving each other one."""

    layouts: dict[str, str]
    skipped: dict[str, str]

    def skip(self, name: str, reason: str) -> None:
        del self.layouts[name]
        self.skipped[name] = reason

    def require_tensors(self) -> None:
        if not self.layouts:
            counts = Counter(self.skipped.values()).most_common(4)
            reasons = "; ".join(f"{count}: {reason}" for reason, count in counts) or "there are none"
            raise ValueError(
                f"no tensor is selected ({reasons}); see `nmsparse prune --dry-run` and --include"
            )


def make_plan(
    checkpoint: Checkpoint, m: int, include: Sequence[str], exclude: Sequence[str], convolutions: bool
) -> Plan:
    tensors = {tensor.name: tensor for _, tensor in checkpoint.tensors()}
    names = NameFilter(tensors, include, exclude)
    plan = Plan({}, {})
    for name, tensor in tensors.items():
        reason = (
            _storage_obstacle(tensor)
            or names.reason_to_skip(name, blocks_only=checkpoint.has_config and len(tensor.shape) == 2)
            or _shape_obstacle(tensor, m, convolutions)
        )
        if reason:
            plan.skipped[name] = reason
        else:
            plan.layouts[name] = _layout_of(tensor)
    return plan


def as_matrices(values: np.ndarray, layout: str) -> np.ndarray:
    """A view with the pruned axes last: for a convolution, one (out, in) matrix per kernel position."""
    return np.moveaxis(values, (0, 1), (-2, -1)) if layout == CONVOLUTION else values


def from_matrices(matrices: np.ndarray, layout: str) -> np.ndarray:
    """The inverse of `as_matrices`."""
    return np.moveaxis(matrices, (-2, -1), (0, 1)) if layout == CONVOLUTION else matrices


def _layout_of(tensor: Tensor) -> str:
    if len(tensor.shape) == 2:
        return MATRIX
    if len(tensor.shape) > 3 or "conv" in tensor.name.lower():
        return CONVOLUTION
    return STACK if is_expert(tensor.name) or tensor.shape[-1] > _LONGEST_UNNAMED_KERNEL else CONVOLUTION


def _storage_obstacle(tensor: Tensor) -> str | None:
    if len(tensor.shape) < 2:
        return "not a matrix"
    if tensor.dtype not in FLOAT_DTYPES:
        return f"quantised or not floating-point ({tensor.dtype})"
    return None if tensor.size else "empty"


def _shape_obstacle(tensor: Tensor, m: int, convolutions: bool) -> str | None:
    is_convolution = _layout_of(tensor) == CONVOLUTION
    if is_convolution and not convolutions:
        return "a convolution (see --convolutions)"
    rows, columns = tensor.shape[:2] if is_convolution else tensor.shape[-2:]
    if rows % m or columns % m:
        return f"{rows}x{columns} does not divide into {m}x{m} blocks"
    return None
