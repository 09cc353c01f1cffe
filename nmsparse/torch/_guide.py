"""The dense branch of a self-guided warm start."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ._sharded import is_sharded

# A checkpoint stores a ramp's position here, so add new ones at the end.
RAMPS = ("linear", "cosine")


class Guide(nn.Module):
    """A dense weight whose share of its layer's output falls from 1 to 0.

    At the end the parameter is emptied, not removed: an optimiser's state dict names parameters by position,
    so this lets the same script resume from before and after the end. FSDP2 cannot resize a parameter, so a
    sharded one is only frozen.
    """

    alpha: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        if is_sharded(like):
            raise ValueError("a sharded layer cannot gain a warm start; call warm_start before fully_shard")
        self.weight = nn.Parameter(like.new_empty(0), requires_grad=False)
        # A tensor, so that torch.compile does not compile again for each value.
        self.register_buffer("alpha", like.new_ones(()), persistent=False)
        self.step, self.steps, self.ramp = 0, 0, RAMPS[0]
        self.is_active = False

    def start(self, weight: Tensor, step: int, steps: int, ramp: str) -> None:
        self._resize(weight.shape)
        self.weight.detach().copy_(weight)
        self.step, self.steps, self.ramp = step, steps, ramp
        self._set_alpha()

    def forward(self, x: Tensor, structured: Tensor) -> Tensor:
        return self.blend(nn.functional.linear(x, self.weight), structured)

    def blend(self, dense: Tensor, structured: Tensor) -> Tensor:
        return torch.lerp(dense, structured, self.alpha.to(structured.dtype))

    @property
    def progress(self) -> Tensor:
        return torch.tensor([self.step, self.steps, RAMPS.index(self.ramp)], device="cpu")

    def advance(self) -> None:
        self.step += 1
        if self.step < self.steps:
            self._set_alpha()
        else:
            self._resize((0,))

    def extra_repr(self) -> str:
        return f"step {self.step} of a {self.ramp} ramp of {self.steps}" if self.is_active else "finished"

    def _resize(self, shape: tuple[int, ...]) -> None:
        self.is_active = math.prod(shape) > 0
        if self.weight.shape != shape:
            self.weight.grad = None
            if not is_sharded(self.weight):
                self.weight.data = self.weight.new_empty(shape)
        self.weight.requires_grad = self.is_active

    def _set_alpha(self) -> None:
        done = self.step / self.steps
        alpha = done if self.ramp == "linear" else math.sin(done * math.pi / 2) ** 2
        # FSDP2 may keep the weight on the CPU, away from the buffers.
        device = self.alpha.device if is_sharded(self.weight) else self.weight.device
        self.alpha = torch.full((), alpha, dtype=self.weight.dtype, device=device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.is_active:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "progress"] = self.progress

    def follow(self, state: dict[str, Any], prefix: str, shape: tuple[int, int]) -> None:
        """Take the size that a checkpoint of this layer needs: it has a guide only in mid-ramp."""
        self._resize(shape if prefix + "progress" in state else (0,))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        progress = state.pop(prefix + "progress", None)
        if self.is_active:
            super()._load_from_state_dict(state, prefix, *args)
        if progress is not None:
            step, steps, ramp = map(int, progress.tolist()) if progress.shape == (3,) else (0, 0, 0)
            if not (0 <= step < steps and 0 <= ramp < len(RAMPS)):
                raise ValueError(f"{prefix}progress in the state dict is no position on a ramp")
            self.step, self.steps, self.ramp = step, steps, RAMPS[ramp]
            self._set_alpha()
