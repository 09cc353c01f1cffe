"""Changing a module for the duration of a `with`: its tensors, its mode, its forward."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from .._core.arrays import cuda_problem

State = dict[str, torch.Tensor]
"""Tensors by their names in the whole model."""


def choose_device(device: Any) -> torch.device:
    """The named device, or the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu, cuda or cuda:INDEX, got {device!r}")
    if chosen.type == "cuda":
        if (chosen.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device is {device!r}, but PyTorch sees {torch.cuda.device_count()} GPUs")
        if problem := cuda_problem():
            raise ValueError(f"{problem}; or choose the device 'cpu'")
    return chosen


def named_tensors(model: nn.Module) -> State:
    """Every parameter and buffer; a shared one under each of its names."""
    every = {"remove_duplicate": False}
    return dict(itertools.chain(model.named_parameters(**every), model.named_buffers(**every)))


def widen(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As it is computed with: on the device, and float32 unless it holds integers."""
    return tensor.to(device, torch.float32 if tensor.is_floating_point() else None)


def widen_all(tensors: State, device: torch.device) -> State:
    """Each tensor widened and contiguous. Tied tensors stay one."""
    copies = {
        key: widen(tensor.detach(), device).contiguous()
        for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items()
    }
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


def replaced(tensors: State, others: State) -> State:
    """`tensors | others`, which also replaces a tied tensor under its other names."""
    by_identity = {id(tensors[name]): other for name, other in others.items()}
    return {name: by_identity.get(id(tensor), tensor) for name, tensor in tensors.items()}


@contextmanager
def holding(model: nn.Module, tensors: State) -> Iterator[None]:
    """Give the model these tensors in place of its own."""
    originals = []
    try:
        for name, tensor in tensors.items():
            parent, _, leaf = name.rpartition(".")
            owner = model.get_submodule(parent)
            slots = owner._parameters if leaf in owner._parameters else owner._buffers
            originals.append((slots, leaf, slots[leaf]))
            slots[leaf] = tensor
        yield
    finally:
        for slots, leaf, original in reversed(originals):
            slots[leaf] = original


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """No dropout and no autocast, and each product by itself, where it can be watched."""
    modes = {module: module.training for module in model.modules()}
    configs = {id(config): config for module in modes if (config := getattr(module, "config", None))}
    experts = [
        (config, config._experts_implementation_internal)
        for config in configs.values()
        if hasattr(config, "_experts_implementation_internal")
    ]
    fuses_attention = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)
        for config, _ in experts:
            config._experts_implementation_internal = "eager"
        with torch.autocast(device.type, enabled=False), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for config, implementation in experts:
            config._experts_implementation_internal = implementation
        torch.backends.mha.set_fastpath_enabled(fuses_attention)
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def standing_in(stand_ins: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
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
