"""Changing how a model runs, for the duration of a `with`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._hf.models import eager_experts


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """No dropout and no autocast, and each product by itself, where it can be watched."""
    modes = {module: module.training for module in model.modules()}
    fuses_attention = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)
        with (
            eager_experts(model),
            torch.autocast(device.type, enabled=False),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fuses_attention)
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def override_forward(stand_ins: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Call each module's stand-in in place of its forward, with that forward before the arguments."""
    own = {module: vars(module).get("forward") for module in stand_ins}
    try:
        for module, stand_in in stand_ins.items():
            module.forward = partial(stand_in, module.forward)
        yield
    finally:
        for module, forward in own.items():
            del module.forward
            if forward is not None:
                module.forward = forward


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The same random numbers every time, and the caller's own afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
