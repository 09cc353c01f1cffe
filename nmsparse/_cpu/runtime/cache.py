"""The disk cache. It gives a kernel back only if its file is whole and none of its sources has changed."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

# Parsing these statements alone is ten times as fast as parsing their files.
_IMPORT = re.compile(r"^[ \t]*((?:from [\w.]+ )?import (?:\([^)]*\)|.*))", re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(FunctionCache):
    """One file for each signature and processor: a checksum, then the machine code. Never a cause of failure.

    The checksum also covers the sources, so a stale file and a damaged one are both compiled again.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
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
        return Path(self.cache_path, f"{self._impl.filename_base}.{variant}.nbc")

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self._stamp + code).digest()


@functools.cache
def _announce_compilation() -> None:
    print("nmsparse: compiling CPU kernels, which takes some seconds; they are then cached", file=sys.stderr)


def sources_of(function: Callable[..., Any]) -> dict[str, bytes]:
    """By name, a digest of each module of its package that ``function`` can take code or constants from."""
    found: dict[str, bytes] = {}
    pending = [part.__module__ for part in _enclosed(function) if hasattr(part, "__code__")]
    while pending:
        module = pending.pop()
        if module not in found:
            found[module], imported = _scan(module)
            pending += imported
    return found


def _stamp(function: Callable[..., Any]) -> bytes:
    constants = [part for part in _enclosed(function) if isinstance(part, int | float | str | None)]
    frozen = numba.__version__, llvmlite.__version__, sorted(sources_of(function).items()), constants
    return hashlib.sha256(repr(frozen).encode()).digest()


def _enclosed(value: Any) -> Iterator[Any]:
    """A function, and all that its closure holds: another module may have handed it a step or a constant."""
    value = getattr(value, "py_func", value)
    yield value
    cells = getattr(value, "__closure__", None) or ()
    for part in value if isinstance(value, tuple) else [cell.cell_contents for cell in cells]:
        yield from _enclosed(part)


@functools.cache
def _scan(module: str) -> tuple[bytes, list[str]]:
    """A module's digest, and the modules of the same top-level package that it imports."""
    path = _file_of(module)
    if path is None:
        raise OSError(f"{module} has no source file")
    source, imported = path.read_bytes(), []
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for statement in _IMPORT.findall(source.decode()):
        with contextlib.suppress(SyntaxError):  # A line of prose can start with "import".
            imported += _modules_in(ast.parse(statement).body[0], package)
    own = [name for name in imported if name.partition(".")[0] == module.partition(".")[0]]
    # In `from a import b`, b is either a module or a name that a defines.
    modules = [name if _file_of(name) else name.rpartition(".")[0] for name in own]
    return hashlib.sha256(source).digest(), [name for name in modules if _file_of(name)]


def _modules_in(statement: ast.stmt, package: str) -> list[str]:
    if isinstance(statement, ast.ImportFrom):
        parent = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
        return [f"{parent}.{alias.name}" for alias in statement.names]
    return [alias.name for alias in statement.names] if isinstance(statement, ast.Import) else []


@functools.cache
def _file_of(module: str) -> Path | None:
    """A module's source, found without importing it."""
    parent, _, name = module.rpartition(".")
    if not parent:
        location = getattr(sys.modules.get(name), "__file__", None)
        return Path(location) if location else None
    above = _file_of(parent)
    if above is None or above.stem != "__init__":
        return None
    candidates = above.parent / name / "__init__.py", above.with_name(f"{name}.py")
    return next((path for path in candidates if path.is_file()), None)
