"""The disk cache. It gives a kernel back only if its file is whole and none of its sources has changed."""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_PACKAGE = Path(__file__).parents[3]
SHARED_SOURCES = _PACKAGE / "_cpu" / "runtime", _PACKAGE / "_core" / "scores.py"
"""All that a kernel may take code or constants from, beside its own folder. A test holds them to that."""

_OF_DISPATCHER = "_cache.load_overload", "_cache.save_overload", "targetctx.refresh"
_OF_CACHE = "reduce", "rebuild", "check_cachable", "filename_base", "locator.ensure_cache_path"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_on_disk(dispatcher: Any) -> Any:
    """Give a dispatcher a :class:`KernelCache`, if its sources can be read and a folder can be written."""
    with contextlib.suppress(RuntimeError, OSError, AttributeError):
        attrgetter(*_OF_DISPATCHER)(dispatcher)
        dispatcher.targetctx.codegen().magic_tuple()
        dispatcher._cache = KernelCache(dispatcher.py_func)
    return dispatcher


class KernelCache(FunctionCache):
    """One file for each signature and processor: a checksum, then the machine code. Never a cause of failure.

    The checksum also covers the sources, so a stale file and a damaged one are both compiled again.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        attrgetter(*_OF_CACHE)(self._impl)
        self._folder = self.cache_path
        # Read the sources now: at the first call they may no longer be the code that was imported.
        self._stamp = _stamp(function)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        try:
            stored = self._path(sig, target_context.codegen()).read_bytes()
        except OSError:
            stored = b""
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == self._checksum(code):
            return self._impl.rebuild(target_context, pickle.loads(code))
        if sys.stderr is not None and sys.stderr.isatty():
            _announce_compilation()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        if not self._impl.check_cachable(data):
            return
        code, path = dumps(self._impl.reduce(data)), self._path(sig, data.codegen)
        staged = path.with_suffix(f".{uuid.uuid4().hex[:12]}.tmp")
        with contextlib.suppress(OSError):
            self._impl.locator.ensure_cache_path()
            try:
                staged.write_bytes(self._checksum(code) + code)
                os.replace(staged, path)
            finally:
                staged.unlink(missing_ok=True)

    def _path(self, sig: Any, codegen: Any) -> Path:
        variant = hashlib.sha256(repr((sig, codegen.magic_tuple())).encode()).hexdigest()[:12]
        return Path(self._folder, f"{self._impl.filename_base}.{variant}.nbc")

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self._stamp + code).digest()


@functools.cache
def _announce_compilation() -> None:
    print("nmsparse: compiling CPU kernels, which takes some seconds; they are then cached", file=sys.stderr)


def _stamp(function: Callable[..., Any]) -> bytes:
    parts = list(_enclosed(function))
    folders = {Path(part.__code__.co_filename).parent for part in parts if hasattr(part, "__code__")}
    constants = [part for part in parts if isinstance(part, int | float | str | None)]
    sources = sorted(map(_digest, folders.union(SHARED_SOURCES)))
    return repr((numba.__version__, llvmlite.__version__, sources, constants)).encode()


def _enclosed(value: Any) -> Iterator[Any]:
    """A function, and all that its closure holds: another module may have handed it a step or a constant."""
    value = getattr(value, "py_func", value)
    yield value
    cells = getattr(value, "__closure__", None) or ()
    for part in value if isinstance(value, tuple) else [cell.cell_contents for cell in cells]:
        yield from _enclosed(part)


@functools.cache
def _digest(path: Path) -> bytes:
    """Of a source file, or of all those in a folder."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return hashlib.sha256(b"".join(file.name.encode() + file.read_bytes() for file in files)).digest()
