"""One warning for a model that trains while nothing moves its warm start or its masks on."""

import functools
import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

PATIENCE = 3
"""The number of optimiser steps without an ``advance`` at which the warning comes."""

_steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def watch(layer: Any) -> None:
    """Count the optimiser steps that a layer takes from now on, if it has a schedule by the first."""
    _steps[layer] = 0
    _register_hook()


def release(layer: Any) -> None:
    _steps.pop(layer, None)


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_post_hook(_count_step)


def _count_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _steps:
        return
    optimised = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    overdue = []
    for layer in list(_steps):
        weight = layer.scheduled_weight()
        if weight is None:
            release(layer)
        elif weight.requires_grad and weight in optimised:
            _steps[layer] += 1
            if _steps[layer] >= PATIENCE:
                overdue.append(layer)
                release(layer)
    if overdue:
        warnings.warn(
            f"after {PATIENCE} optimiser steps, the warm start or mask schedule of {len(overdue)} layers "
            "has not moved; call nmsparse.torch.advance after each step, or give Trainer an AdvanceCallback",
            stacklevel=3,
        )
