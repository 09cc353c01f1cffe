"""The dense branch of a self-guided warm start."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ._sharded import is_sharded

# A checkpoint stores a ramp's position here, so add new ones at the end.
RAMPS = ("linear", "cosine")
_FACTOR, _GUIDE = frozenset({"factors.0"}), frozenset({"guide.weight", "guide.progress"})


class Guide(nn.Module):
    """A dense weight whose share of its layer's output falls from 1 to 0.

    At the end the parameter is emptied, not removed: an optimiser's state dict names parameters by position,
    so this lets the same script resume from before and after the end. FSDP2 cannot resize a parameter, so a
    sharded one is only frozen.
    """

    alpha: Tensor
    progress: Tensor  # a buffer, since PyTorch sends nothing else of a checkpoint from rank to rank

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        if is_sharded(like):
            raise ValueError("a sharded layer cannot gain a warm start; call warm_start before fully_shard")
        self.weight = nn.Parameter(like.new_empty(0), requires_grad=False)
        # A tensor, so that torch.compile does not compile again for each value.
        self.register_buffer("alpha", like.new_ones(()), persistent=False)
        self.step, self.steps, self.ramp = 0, 0, RAMPS[0]
        self.register_buffer("progress", self._position(like.device))
        self.is_active = False

    def start(self, weight: Tensor, step: int, steps: int, ramp: str) -> None:
        self.resize(weight.shape)
        self.weight.detach().copy_(weight)
        self.step, self.steps, self.ramp = step, steps, ramp
        self._set_position()

    def forward(self, x: Tensor, structured: Tensor) -> Tensor:
        return self.blend(nn.functional.linear(x, self.weight), structured)

    def blend(self, dense: Tensor, structured: Tensor) -> Tensor:
        return torch.lerp(dense, structured, self.alpha.to(structured.dtype))

    def advance(self) -> None:
        self.step += 1
        if self.step < self.steps:
            self._set_position()
        else:
            self.resize((0,))

    def extra_repr(self) -> str:
        return f"step {self.step} of a {self.ramp} ramp of {self.steps}" if self.is_active else "finished"

    def resize(self, shape: tuple[int, ...]) -> None:
        self.is_active = math.prod(shape) > 0
        if self.weight.shape != shape:
            self.weight.grad = None
            if not is_sharded(self.weight):
                self.weight.data = self.weight.new_empty(shape)
        self.weight.requires_grad = self.is_active

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "progress" not in self._buffers:  # Older pickles lack it.
            self.register_buffer("progress", self._position(self.alpha.device))

    def _set_position(self) -> None:
        done = self.step / self.steps
        alpha = done if self.ramp == "linear" else math.sin(done * math.pi / 2) ** 2
        # FSDP2 may keep the weight on the CPU, away from the buffers.
        device = self.alpha.device if is_sharded(self.weight) else self.weight.device
        self.alpha = torch.full((), alpha, dtype=self.weight.dtype, device=device)
        self.progress = self._position(device)

    def _position(self, device: Any) -> Tensor:
        return torch.tensor([self.step, self.steps, RAMPS.index(self.ramp)], device=device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.is_active:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "progress"] = self._position("cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if not self.is_active:
            return
        progress = state.get(prefix + "progress")
        if progress is not None:
            step, steps, ramp = map(int, progress.tolist()) if progress.shape == (3,) else (0, 0, 0)
            if not (0 <= step < steps and 0 <= ramp < len(RAMPS)):
                raise ValueError(f"{prefix}progress in the state dict is no position on a ramp")
            self.step, self.steps, self.ramp = step, steps, RAMPS[ramp]
        super()._load_from_state_dict(state, prefix, *args)
        if self.steps:
            self._set_position()


def follow_checkpoint(layer: Any, state: dict[str, Any], prefix: str) -> None:
    """Give a Kronecker-sparse layer a guide if the checkpoint has one, and end it if not.

    Only the lack of a guide shows that a ramp is over, and a checkpoint may come shard by shard in any order.
    So the layer remembers which parts it has loaded since its last step.
    """
    parts = {key for key in _GUIDE | _FACTOR if prefix + key in state}
    if layer.guide is not None and state.get(prefix + "guide.progress") is layer.guide.progress:
        # torch.distributed.checkpoint has filled what the checkpoint lacks with the model's own tensors.
        parts -= _GUIDE | (_FACTOR if state.get(prefix + "factors.0") is layer.factors[0] else set())
    if not parts:
        return
    earlier = layer.loaded_parts
    if parts == _FACTOR and earlier > _FACTOR:
        raise ValueError(
            f"{prefix}guide came from a checkpoint in shards, and these factors may start another; "
            "merge the shards into one state dict, or load them into a new model"
        )
    layer.loaded_parts = frozenset() if parts == _GUIDE | _FACTOR else earlier | parts
    if (earlier if parts == _FACTOR else parts) & _GUIDE:
        if layer.guide is None:
            layer.guide = Guide(layer.factors[0])
        layer.guide.resize((layer.out_features, layer.in_features))
    elif layer.guide is not None:
        layer.guide.resize((0,))
