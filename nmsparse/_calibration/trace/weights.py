"""The weights that calibration can prune, and the matrices in them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core import arrays
from ..._core.name_filter import EXPERTS, is_expert
from ..._core.scheme import Scheme
from ...torch.dense import is_conv1d, is_dense
from .structure import CONVOLUTIONS, block_of, find_places, find_stacks


class Piece(NamedTuple):
    """What one product multiplies by: a whole weight, or some of its rows, such as one expert's."""

    name: str
    first: int
    stop: int
    inputs_axis: int
    is_convolution: bool = False

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its part of a tensor that is laid out like the weight: (out, *kernel, in)."""
        if self.is_convolution:
            return tensor.movedim(self.inputs_axis, -1)[self.first : self.stop]
        return tensor.flatten(0, -2)[self.first : self.stop].movedim(self.inputs_axis, -1)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.view(tensor).flatten(1)

    def write(self, tensor: torch.Tensor, matrix: torch.Tensor) -> None:
        view = self.view(tensor)
        view.copy_(matrix.unflatten(1, view.shape[1:]))


class Weight(NamedTuple):
    """`inputs_axis` is that of a matrix or a convolution's channels; None if only a product can tell.

    An `expert_group` names the same layer in all the experts of a mixture, which are pruned together.
    """

    shape: tuple[int, ...]
    scheme: Scheme
    inputs_axis: int | None
    is_convolution: bool
    expert_group: str | None

    @property
    def rows(self) -> int:
        """The length of the axis that its pieces divide."""
        if self.is_convolution:
            return self.shape[0 if self.inputs_axis else 1]
        return torch.Size(self.shape[:-1]).numel()

    def gram_values(self, copies: int) -> int:
        """At the least: the Gram matrices of all its pieces, while a solver has `copies` of one."""
        if self.is_convolution:
            return copies * (torch.Size(self.shape).numel() // self.rows) ** 2
        inputs = min(self.shape[-2:]) if self.inputs_axis is None else self.shape[self.inputs_axis]
        return (torch.Size(self.shape[:-2]).numel() + copies - 1) * inputs**2

    def obstacle(self) -> str | None:
        axes = self.shape[:2] if self.is_convolution else self.shape[-2:]
        scheme = self.scheme._replace(transposable=True) if self.inputs_axis is None else self.scheme
        return scheme.obstacle(axes[::-1] if self.inputs_axis == 0 else axes)


class TextWeights:
    """The `weights` in the blocks that text runs through, and the `places` of experts and routers."""

    def __init__(self, model: Any, scheme: Scheme, *, convolutions: bool) -> None:
        self.blocks = [name for stack in find_stacks(model) for name in stack]
        self.places = find_places(model)
        self.weights = {
            name: weight
            for name, weight in find_weights(model, scheme, self.places).items()
            if block_of(name, self.blocks) and (convolutions or not weight.is_convolution)
        }

    def why_unfit(self, name: str) -> str:
        if block_of(name, self.blocks):
            return "not a linear layer's or an expert's weight, so it cannot be calibrated"
        return "outside the main blocks, as a vision tower is"


def find_weights(
    model: nn.Module, scheme: Scheme, places: Mapping[str, str], *, any_matrix: bool = False
) -> dict[str, Weight]:
    """Those of linear layers, convolutions and experts, each under its first name; or of any matrix."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    weights = {}
    for name, weight in model.named_parameters():
        if weight.ndim < 2 or id(weight) in tables or not arrays.is_float(weight.dtype):
            continue
        parent, _, leaf = name.rpartition(".")
        module, is_placed = model.get_submodule(parent), places.get(name) == EXPERTS
        is_convolution = isinstance(module, CONVOLUTIONS)
        group = _expert_group(model, name, is_placed)
        if leaf == "weight" and is_convolution:
            inputs_axis = 0 if module.transposed else 1
        elif leaf == "weight" and weight.ndim == 2 and is_dense(module):
            inputs_axis = 0 if is_conv1d(module) else 1
        elif not is_convolution and weight.ndim <= 3 and (is_placed or is_expert(name)):
            inputs_axis, group = None, name  # a stack of experts
        elif weight.ndim == 2 and any_matrix:
            inputs_axis = None
        else:
            continue
        weights[name] = Weight(tuple(weight.shape), scheme, inputs_axis, is_convolution, group)
    return weights


def _expert_group(model: nn.Module, name: str, is_placed: bool) -> str | None:
    """For a layer in a list of experts, its name without its expert's."""
    parts = name.split(".")
    for end in reversed(range(len(parts) - 1)):
        if isinstance(model.get_submodule(".".join(parts[:end])), nn.ModuleList | nn.ModuleDict):
            is_routed = is_placed or (end > 0 and is_expert(parts[end - 1]))
            return ".".join([*parts[:end], "*", *parts[end + 1 :]]) if is_routed else None
    return None
