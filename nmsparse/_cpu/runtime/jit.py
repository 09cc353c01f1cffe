"""How the kernels are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba

from .cache import KernelCache
from .passes import ApartCompiler, KernelCompiler, StepCompiler

# Kernels work on raw pointers: no reference counts, no bounds checks and no exceptions.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
    "_nrt": False,
}

ROUTINE_ARGUMENTS = (numba.types.CPointer(numba.int64),)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that runs without the GIL and is cached on disk where a folder is writable.

    The cache knows a kernel by its qualified name, so each closure needs its own.
    """
    return _cached(function)


def address_of_routine(function: Callable[..., None], name: str) -> int:
    """Compile ``function(fields)`` once for all the kernels that call it, by ``records.call_routine``."""
    function.__qualname__ = name
    routine = _cached(function, no_cpython_wrapper=True)
    routine.compile(ROUTINE_ARGUMENTS)
    compiled = routine.overloads[ROUTINE_ARGUMENTS]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def _cached(function: Callable[..., Any], **options: bool) -> Any:
    dispatcher = numba.njit(pipeline_class=KernelCompiler, **_OPTIONS, **options)(function)
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = KernelCache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compile a step that only kernels call. It is inlined if its caller is, or if LLVM sees fit."""
    return _step(function, pipeline_class=StepCompiler)


def apart(function: Callable[..., Any]) -> Any:
    """Compile a step that stays a function of its own. A long one then compiles faster."""
    return _step(function, pipeline_class=ApartCompiler, forceinline=False)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small step into each of its callers."""
    return _step(function, pipeline_class=StepCompiler, forceinline=True)


def _step(function: Callable[..., Any], **options: Any) -> Any:
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS, **options)(function)
