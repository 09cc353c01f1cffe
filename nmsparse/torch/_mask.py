"""A transposable mask on a parameter, fixed or refreshed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._checks import check_integer, check_pattern
from ..masks import is_transposable, transposable_mask
from ._sharded import assign, whole


class Descent(NamedTuple):
    """After ``step`` of ``steps``, on the way from keeping ``first`` of every m to keeping ``last``."""

    step: int
    steps: int
    first: int
    last: int

    @property
    def n(self) -> int:
        return self.first - (self.first - self.last) * self.step // self.steps


class Mask(nn.Module):
    """Masks a matrix, or the b×c blocks of a Kronecker-sparse factor."""

    keep: Tensor
    descent: Descent | None = None

    def __init__(self, weight: Tensor, n: int, m: int, refresh_every: int | None) -> None:
        super().__init__()
        self.n, self.m = check_pattern(n, m)
        if refresh_every is not None and check_integer("refresh_every", refresh_every) < 1:
            raise ValueError(
                f"refresh_every must be at least 1, or None for a fixed mask, got {refresh_every}"
            )
        rows, columns = _blocks_last(weight).shape[-2:]
        if rows % self.m or columns % self.m:
            what = "weight" if weight.ndim == 2 else f"block of pattern {tuple(weight.shape)}"
            raise ValueError(f"the {rows}×{columns} {what} needs sides that are multiples of m={m}")
        self.refresh_every, self.age = refresh_every, 0
        self.register_buffer("keep", torch.ones_like(weight, dtype=torch.bool))

    @property
    def is_scheduled(self) -> bool:
        return self.refresh_every is not None or (self.descent is not None and self.n > self.descent.last)

    def forward(self, weight: Tensor) -> Tensor:
        if self.refresh_every is None:
            return torch.where(self.keep, weight, 0)
        # Straight through: a pruned entry is w - w = +0.0, and its gradient still reaches w.
        return weight - torch.where(self.keep, 0, weight.detach())

    @torch.no_grad()
    def choose(self, weight: Tensor) -> None:
        """Solve for the mask of ``weight``. A fixed mask also zeroes what it prunes."""
        self.age = 0
        if weight.is_meta:
            return
        entries = whole(weight)
        solve = lossless_mask if self.refresh_every is None else transposable_mask
        _blocks_last(self.keep).copy_(solve(_blocks_last(entries), self.n, self.m))
        if self.refresh_every is None:
            assign(weight, self(entries))

    def advance(self, weight: Tensor) -> None:
        if self.refresh_every is not None:
            self.age += 1
            if self.age >= self.refresh_every:
                self.choose(weight)
        elif self.descent is not None and self.n > self.descent.last:
            descent = self.descent._replace(step=self.descent.step + 1)
            if descent.n < self.n:
                self._narrow(weight, descent.n)
            self.descent = descent

    def extra_repr(self) -> str:
        return f"{self.n}:{self.m}, refresh_every={self.refresh_every}"

    @torch.no_grad()
    def _narrow(self, weight: Tensor, n: int) -> None:
        """Keep the best n of every m among those that are kept now."""
        entries, keep = self(whole(weight)), _blocks_last(self.keep)
        # A mask that was taken from a pruned weight with spare zeros may hold no full one.
        is_full = int(keep.sum()) * self.m == keep.numel() * self.n
        keep &= transposable_mask(_blocks_last(entries), n, self.m, within=keep if is_full else None)
        self.n = n
        assign(weight, self(entries))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "age"] = torch.tensor(self.age, device="cpu")
        if self.descent is not None:
            destination[prefix + "descent"] = torch.tensor(self.descent, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.age = int(state.pop(prefix + "age", self.age))
        if prefix + "descent" in state:
            self._follow(state.pop(prefix + "descent"), prefix)
        keep = state.get(prefix + "keep")
        if keep is not None:
            keep = state[prefix + "keep"] = keep.bool()
        if keep is not None and not keep.is_meta and not is_transposable(_blocks_last(keep), self.n, self.m):
            raise ValueError(
                f"{prefix}keep in the state dict is no transposable {self.n}:{self.m} mask; "
                "build the layer with the pattern that it was saved with"
            )
        super()._load_from_state_dict(state, prefix, *args)

    def _follow(self, stored: Tensor, prefix: str) -> None:
        step, steps, first, last = map(int, stored.tolist()) if stored.shape == (4,) else (0, 0, 0, 0)
        if not (0 <= step <= steps > 0 and 1 <= last < first <= self.m and self.refresh_every is None):
            raise ValueError(
                f"{prefix}descent in the state dict is no schedule for a fixed mask with m={self.m}"
            )
        self.descent = Descent(step, steps, first, last)
        self.n = self.descent.n


def lossless_mask(weight: Tensor, n: int, m: int) -> Tensor:
    """The best transposable mask, which keeps every nonzero of a weight that already has the pattern."""
    keep = transposable_mask(weight, n, m, pad=True)
    # A pruned weight with spare zeros may fit in no mask of exactly n to a line.
    if is_transposable(weight, n, m) and weight.masked_fill(keep, 0).any():
        return weight != 0
    return keep


def _blocks_last(weight: Tensor) -> Tensor:
    return weight.permute(0, 3, 1, 2) if weight.ndim == 4 else weight
