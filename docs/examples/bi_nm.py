"""Bi-NM (Zhang et al. 2023, arXiv:2302.06058), the baseline with one mask for each direction.

The forward mask is an ordinary N:M one, so it keeps better weights than a transposable mask can. The input
gradient then has to drop some of them to be N:M along the columns, and is only approximate. The paper's
search for a row permutation that drops fewer is left out.
"""

from typing import Any

import torch
from torch import Tensor, nn

import nmsparse as nm


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, n: int, m: int) -> Tensor:
        ctx.pattern = n, m
        ctx.save_for_backward(x, w)
        return x @ w.T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, w = ctx.saved_tensors
        backward_w = nm.apply_mask(w, nm.nm_mask(w, *ctx.pattern, axis=0))
        return dy @ backward_w, dy.flatten(0, -2).T @ x.flatten(0, -2), None, None


class BiNMLinear(nn.Module):
    """Stands in for an ``nn.Linear`` or a GPT-2 ``Conv1D``, with a fixed forward mask."""

    def __init__(self, dense: nn.Module, n: int, m: int) -> None:
        super().__init__()
        weight = (dense.weight if isinstance(dense, nn.Linear) else dense.weight.T).detach().contiguous()
        self.n, self.m = n, m
        self.register_buffer("keep", nm.nm_mask(weight, n, m))
        self.weight, self.bias = nn.Parameter(nm.apply_mask(weight, self.keep)), dense.bias

    def forward(self, x: Tensor) -> Tensor:
        y = _Product.apply(x, torch.where(self.keep, self.weight, 0), self.n, self.m)
        return y if self.bias is None else y + self.bias
