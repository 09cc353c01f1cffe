"""PyTorch layers on nmsparse's kernels, and what a training loop needs for them."""

from .._extras import needs_extra

with needs_extra("torch", "nmsparse.torch"):
    from ._ks_linear import KSLinear, MonarchLinear
    from ._packed_linear import PackedLinear
    from ._sparse_linear import TransposableSparseLinear
    from ._swap import SwapReport, swap_linear_layers
    from ._training import advance, parameter_groups, prune_gradually, warm_start

__all__ = [
    "KSLinear",
    "MonarchLinear",
    "PackedLinear",
    "SwapReport",
    "TransposableSparseLinear",
    "advance",
    "parameter_groups",
    "prune_gradually",
    "swap_linear_layers",
    "warm_start",
]
