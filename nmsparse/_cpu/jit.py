"""How the kernels are compiled and cached."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

# Kernels work on raw pointers: no reference counts, no bounds checks and no exceptions.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
    "_nrt": False,
}


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _PackageCache(FunctionCache):
    """Numba's disk cache, but stale when any file of the back end changes, and never a cause of failure."""

    def _use_file_for(self, sig: Any, codegen: Any) -> None:
        # With one index for all signatures, two processes compiling at once can claim the same data file.
        suffix = hashlib.sha256(repr((sig, codegen.magic_tuple())).encode()).hexdigest()[:12]
        self._cache_file = IndexDataCacheFile(
            self.cache_path, f"{self._impl.filename_base}.{suffix}", _source_digest()
        )

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # The default also hashes a closure's jitted functions, which pickle differently in every process.
        return sig, codegen.magic_tuple()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        self._use_file_for(sig, target_context.codegen())
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # A damaged file can fail to unpickle in any way; compiling again replaces it.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        self._use_file_for(sig, data.codegen)
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that runs without the GIL and is cached on disk where a folder is writable.

    The cache knows a kernel by its qualified name, so each closure needs its own.
    """
    dispatcher = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = _PackageCache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compile a step that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small step into each of its callers."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
