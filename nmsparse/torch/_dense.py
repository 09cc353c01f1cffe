"""What the structured layers share with dense ones, and take over from them."""

import math

import torch
from torch import Tensor, nn


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def is_conv1d(layer: nn.Module) -> bool:
    """Whether this is the ``Conv1D`` of transformers' GPT-2: a linear layer that stores (in, out)."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def dense_weight(layer: nn.Module) -> Tensor:
    """The weight as (out, in)."""
    if is_conv1d(layer):
        return layer.weight.T
    if isinstance(layer, nn.Linear):
        return layer.weight
    raise TypeError(f"dense must be an nn.Linear or a transformers Conv1D, got {type(layer).__name__}")


def reset_bias(bias: Tensor | None, in_features: int) -> None:
    if bias is not None:
        nn.init.uniform_(bias, -1 / math.sqrt(in_features), 1 / math.sqrt(in_features))


def take_over(layer: nn.Module, source: nn.Module, weights: dict[str, Tensor]) -> None:
    """Give a layer from the meta device these weights, and the bias and the modes of ``source``."""
    trainable = any(p.requires_grad for p in source.parameters() if p is not source.bias)
    layer.to_empty(device=next(source.parameters()).device).train(source.training)
    with torch.no_grad():
        for name, value in weights.items():
            layer.get_parameter(name).copy_(value).requires_grad_(trainable)
        if source.bias is not None:
            layer.bias.copy_(source.bias).requires_grad_(source.bias.requires_grad)
