"""Whose an array is, and where it lies."""

import functools
import sys
from collections.abc import Callable, Mapping

import numpy as np

from . import dlpack, pytorch
from .dtypes import Array

HOST = -1
"""In place of a CUDA device's number."""

NUMPY, TORCH, CUPY, JAX, OTHER = "numpy", "torch", "cupy", "jax", "other"
STAND_IN = "a tensor without plain memory"

# DLDeviceType in dlpack.h.
_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13


def _framework_of(kind: type) -> str:
    torch, cupy, jax = map(sys.modules.get, (TORCH, CUPY, JAX))
    if issubclass(kind, np.ndarray | np.generic | list | tuple):
        return NUMPY
    if torch and issubclass(kind, torch.Tensor):
        return STAND_IN if pytorch.is_stand_in(kind) else TORCH
    if cupy and issubclass(kind, cupy.ndarray):
        return CUPY
    return JAX if jax and issubclass(kind, (jax.Array, jax.core.Tracer)) else OTHER


framework_of: Callable[[type], str] = functools.lru_cache(maxsize=256)(_framework_of)
"""Whose arrays have this type. It imports nothing: a framework that is not loaded has no arrays."""


def device_of(name: str, value: Array) -> int:
    """The number of an array's CUDA device, or ``HOST``."""
    framework = framework_of(type(value))
    if framework is NUMPY:
        return HOST
    if framework is TORCH:
        return HOST if value.is_cpu else pytorch.gpu_of(name, value)
    if framework is STAND_IN:
        raise pytorch.no_plain_memory(name, f"is a {type(value).__name__}")
    if framework is CUPY:
        return value.data.device_id
    if framework is JAX:
        _check_has_data(name, value)
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(
            f"{name} must be an array (NumPy, CuPy, PyTorch, JAX or any with __dlpack__), "
            f"got {type(value).__name__}"
        )
    with dlpack.explained(name):
        place, index = value.__dlpack_device__()
    if place in (_CPU, _CUDA_HOST):
        return HOST
    if place in (_CUDA, _CUDA_MANAGED):
        return int(index)
    raise ValueError(f"{name} is on DLPack device type {int(place)}; move it to the CPU or a CUDA device")


def common_device(named: Mapping[str, Array]) -> int:
    """The one device of those arguments that are not None."""
    for value in named.values():  # Most calls end here, and a small one would notice anything longer.
        framework = framework_of(type(value))
        if not (framework is NUMPY or (framework is TORCH and value.is_cpu)):
            break
    else:
        return HOST
    common = None
    for name, value in named.items():
        if value is not None:
            device = device_of(name, value)
            if common is not None and device != common:
                raise ValueError(f"{_places(named)}; move them to one device")
            common = device
    return device_of(next(iter(named)), None) if common is None else common


def _check_has_data(name: str, array: Array) -> None:
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError(
            f"{name} is being traced and holds no data; use nmsparse.jax under jit, vmap and grad"
        )
    if array.is_deleted():
        raise TypeError(f"{name} was deleted or donated, and holds no data")


def _places(named: Mapping[str, Array]) -> str:
    devices = {name: device_of(name, value) for name, value in named.items() if value is not None}
    return ", ".join(f"{name} is on {'the CPU' if d == HOST else f'cuda:{d}'}" for name, d in devices.items())
