"""The arms of the experiments: which projections of a block are Monarch matrices, and how they run."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nmsparse.torch import MonarchLinear, warm_start

WARM_START_STEPS = 200


class BmmMonarchLinear(MonarchLinear):
    """The same weights without the fused kernels: permute, ``torch.bmm`` and permute back for each factor."""

    def forward(self, x: Tensor) -> Tensor:
        y = x.reshape(-1, self.in_features)
        for w in reversed(self.factors):
            a, b, c, d = w.shape
            slices = y.reshape(-1, a, c, d).permute(1, 3, 0, 2).reshape(a * d, -1, c)
            blocks = w.permute(0, 3, 2, 1).reshape(a * d, c, b)
            # bmm takes a slow path on the CPU unless each matrix has a unit stride.
            products = torch.bmm(slices if d == 1 else slices.contiguous(), blocks.contiguous())
            y = products.view(a, d, -1, b).permute(2, 0, 3, 1)
        y = y.reshape(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True)
class Arm:
    """``monarch`` names the projections to replace: GLA has q, k, v, gate and out, Mamba-2 in and out."""

    monarch: tuple[str, ...] = ()
    layer: type[MonarchLinear] = MonarchLinear
    warm_steps: int = 0

    def projection(self, name: str, in_features: int, out_features: int) -> nn.Module:
        if name in self.monarch:
            return self.layer(in_features, out_features, bias=False)
        dense = nn.Linear(in_features, out_features, bias=False)
        # The rule of a Monarch factor, applied to one block, so that no arm starts at a better scale.
        nn.init.normal_(dense.weight, std=math.sqrt(min(in_features, out_features)) / in_features)
        return dense

    def prepare(self, model: nn.Module) -> nn.Module:
        if self.warm_steps:
            warm_start(model, self.warm_steps)
        return model


QKV = ("q", "k", "v", "in")
ALL = (*QKV, "gate", "out")
ARMS = {
    "dense": Arm(),
    "monarch": Arm(QKV),
    "monarch-warm": Arm(QKV, warm_steps=WARM_START_STEPS),
    "monarch-all": Arm(ALL),
    "monarch-all-bmm": Arm(ALL, BmmMonarchLinear),
}
