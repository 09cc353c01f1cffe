"""What the structured layers share with dense ones, and take over from them."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from ._compat import has_hooks
from ._pretrained import note_change
from ._step_checks import note_replacement
from .layer import StructuredLinear


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def is_conv1d(layer: nn.Module) -> bool:
    """Whether this is the ``Conv1D`` of transformers' GPT-2: a linear layer that stores (in, out)."""
    return _is_from_transformers(layer, "Conv1D")


def is_in_place_of_conv1d(layer: nn.Module) -> bool:
    return is_conv1d(layer) or getattr(layer, "replaces_conv1d", False)


def is_dense(layer: Any) -> bool:
    return (isinstance(layer, nn.Linear) and not isinstance(layer, StructuredLinear)) or is_conv1d(layer)


def _is_from_transformers(layer: nn.Module, name: str) -> bool:
    return type(layer).__name__ == name and type(layer).__module__.startswith("transformers.")


def dense_weight(layer: nn.Module) -> Tensor:
    """The weight as (out, in)."""
    if not is_dense(layer):
        raise TypeError(f"dense must be an nn.Linear or a transformers Conv1D, got {type(layer).__name__}")
    return layer.weight.T if is_conv1d(layer) else layer.weight


def count_owners(model: nn.Module) -> Counter[nn.Parameter]:
    """How many of the model's modules hold each parameter."""
    return Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))


def obstacle(dense: nn.Module, owners: Counter[nn.Parameter]) -> str | None:
    """What a replacement of this dense layer would lose."""
    # Falcon's layer only spells out nn.Linear's product.
    is_known = is_conv1d(dense) or _is_from_transformers(dense, "FalconLinear")
    if "forward" in vars(dense) or not (is_known or type(dense).forward is nn.Linear.forward):
        return f"this {type(dense).__name__} has a forward of its own"
    if type(dense.weight) is not nn.Parameter:
        return "its weight is lazy, quantised, sharded or parametrised"
    if has_hooks(dense):
        return "it has hooks"
    if any(owners[parameter] > 1 for parameter in dense.parameters()):
        return "it shares a parameter with another layer"
    return None


def weight_obstacle(model: nn.Module, name: str, owners: Counter[nn.Parameter]) -> str | None:
    """Why no layer of ours can take the place of the module that has the named weight."""
    path, _, leaf = name.rpartition(".")
    if leaf != "weight" or not is_dense(dense := model.get_submodule(path)):
        return "it is not a linear layer's weight"
    return obstacle(dense, owners) if path else "its layer is the model itself"


def reset_bias(bias: Tensor | None, in_features: int) -> None:
    if bias is not None:
        nn.init.uniform_(bias, -1 / math.sqrt(in_features), 1 / math.sqrt(in_features))


def materialize(layer: nn.Module, source: nn.Module, weights: dict[str, Tensor]) -> None:
    """Give a layer from the meta device these weights, and the bias and the modes of ``source``."""
    layer.to_empty(device=next(source.parameters()).device).train(source.training)
    with torch.no_grad():
        for name, value in weights.items():
            layer.get_parameter(name).copy_(value).requires_grad_(has_trainable_weight(source))
        if source.bias is not None:
            layer.bias.copy_(source.bias).requires_grad_(source.bias.requires_grad)
    layer.replaces_conv1d = is_in_place_of_conv1d(source)
    note_replacement(source, layer)
    if not next(source.parameters()).is_meta:  # or else the model is yet to be loaded
        note_change(layer)


def has_trainable_weight(layer: nn.Module) -> bool:
    return any(p.requires_grad for p in layer.parameters() if p is not layer.bias)
