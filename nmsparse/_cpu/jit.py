"""How the kernels are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba

from .cache import KernelCache
from .pipeline import KernelCompiler, StepCompiler

# Kernels work on raw pointers: no reference counts, no bounds checks and no exceptions.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
    "_nrt": False,
}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that runs without the GIL and is cached on disk where a folder is writable.

    The cache knows a kernel by its qualified name, so each closure needs its own.
    """
    dispatcher = numba.njit(pipeline_class=KernelCompiler, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = KernelCache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compile a step that only kernels call."""
    return numba.njit(pipeline_class=StepCompiler, no_cpython_wrapper=True, **_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small step into each of its callers."""
    return numba.njit(pipeline_class=StepCompiler, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(
        function
    )
