"""The pattern that ``from_dense`` takes where its caller names none."""

from fractions import Fraction

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.scheme import Scheme, check_scheme
from .._core.scores import MAX_M
from ..masks import is_transposable

DEFAULT = Scheme(2, 4)


def choose_scheme(weight: Tensor, n: int | None, m: int | None, transposable: bool | None) -> Scheme:
    """The caller's choices. What is None is the default, unless that would prune a pruned weight again."""
    is_named = n is not None or m is not None
    asked = check_scheme(
        DEFAULT.n if n is None else n, DEFAULT.m if m is None else m, transposable is not False
    )
    if weight.is_meta or not weight.numel() or (is_named and transposable is not None):
        return asked
    kept = weight.detach() != 0
    if _most_kept(kept, asked.m) <= asked.n:
        n, m = asked.n, asked.m
    elif is_named or not (found := find_row_pattern(kept)):
        return asked
    else:
        n, m = found
    own = Scheme(n, m, transposable is not False and is_transposable(kept, n, m))
    if transposable and not own.transposable:
        raise ValueError(
            f"this layer is already pruned to {own}, and a transposable mask would drop more of its weights; "
            f"keep them with PackedLinear.from_dense(n={n}, m={m}, transposable=False), or pass n and m to "
            "prune it again"
        )
    return own


def find_row_pattern(kept: Tensor) -> tuple[int, int] | None:
    """The sparsest n:m that every row of a mask obeys, with the least m; or None if there is none."""
    if kept[0].all():
        return None
    sizes = range(2, min(MAX_M, kept.shape[1]) + 1)
    usual = [m for m in sizes if kept.shape[1] % m == 0 or m.bit_count() == 1]
    patterns = [(n, m) for m in usual if (n := _most_kept(kept, m)) < m]
    return min(patterns, key=lambda pattern: Fraction(*pattern), default=None)


def kept_per_group(kept: Tensor, m: int) -> Tensor:
    """For each group of m in each row of a mask, how many it keeps."""
    return F.pad(kept, (0, -kept.shape[1] % m)).unflatten(1, (-1, m)).sum(dim=2, dtype=torch.uint8)


def _most_kept(kept: Tensor, m: int) -> int:
    return int(kept_per_group(kept, m).max())
