"""How the kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

from .numba_internals import cache_on_disk, compiler

ROUTINE_ARGUMENTS = (numba.types.CPointer(numba.int64),)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that runs without the GIL and is cached on disk where a folder is writable.

    The cache knows a kernel by its qualified name, so each closure needs its own.
    """
    return cache_on_disk(numba.njit(**compiler.KERNEL)(function))


def address_of_routine(function: Callable[..., None], name: str) -> int:
    """Compile ``function(fields)`` once for all the kernels that call it, by ``records.call_routine``."""
    function.__qualname__ = name
    return compiler.compile_routine(function, ROUTINE_ARGUMENTS, cache_on_disk)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a step that only kernels call. It is inlined if its caller is, or if LLVM sees fit."""
    return numba.njit(**compiler.STEP)(function)


def noinline(function: Callable[..., Any]) -> Any:
    """Compile a step that stays a function of its own. A long one then compiles faster."""
    return numba.njit(**compiler.NOINLINE, forceinline=False)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small step into each of its callers."""
    return numba.njit(**compiler.STEP, forceinline=True)(function)
