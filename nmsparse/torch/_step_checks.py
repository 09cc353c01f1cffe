"""Stopping a training run in which a schedule stands still, or a replaced layer is left out."""

import functools
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

PATIENCE = 3
"""The optimiser step at which such a run is stopped. An optimiser that wraps another counts twice."""

_unadvanced: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_successors: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], Counter[int]]] = (
    weakref.WeakKeyDictionary()
)


def expect_advance(layer: Any) -> None:
    """Count the optimiser steps that a layer takes from now on, if it has a schedule by the first."""
    _unadvanced[layer] = 0
    _register_hook()


def note_advance(layer: Any) -> None:
    _unadvanced.pop(layer, None)


def note_replacement(old: nn.Module, new: nn.Module) -> None:
    """``new`` may take the place of a layer whose parameters an optimiser already holds."""
    earlier = _successors[old][0] if old in _successors else []
    _successors[new] = [*earlier, *map(weakref.ref, old.parameters())], Counter()
    _register_hook()


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_post_hook(_check_step)


def _check_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not (_unadvanced or _successors):
        return
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    _check_successors(held, id(optimizer))
    _check_schedules(held)


def _check_schedules(held: set[Tensor]) -> None:
    for layer in list(_unadvanced):
        weights = layer.scheduled_weights()
        if not weights:
            del _unadvanced[layer]
        elif any(weight.requires_grad and weight in held for weight in weights):
            _unadvanced[layer] += 1
            if _unadvanced[layer] >= PATIENCE:
                raise RuntimeError(
                    f"after {PATIENCE} optimiser steps, the warm start or mask schedule of a "
                    f"{type(layer).__name__} has not moved; call nmsparse.torch.advance after each step, "
                    "or give Trainer an nmsparse.transformers.AdvanceCallback"
                )


def _check_successors(held: set[Tensor], optimizer: int) -> None:
    for layer, (references, misses) in list(_successors.items()):
        old = [parameter for reference in references if (parameter := reference()) is not None]
        if not old or not held.isdisjoint(layer.parameters()):
            del _successors[layer]
        elif not held.isdisjoint(old) and any(map(_has_gradient, layer.parameters())):
            misses[optimizer] += not any(map(_has_gradient, old))
            if misses[optimizer] >= PATIENCE:
                raise RuntimeError(
                    f"a {type(layer).__name__} has replaced a layer after the optimiser was made, and is not "
                    "being trained; make a new optimiser after swapping, converting or restoring layers"
                )


def _has_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None and bool(parameter.grad.any())
