"""Compile the emulator and kernels with g++, into a cache on disk keyed by their source."""

import fcntl
import functools
import hashlib
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests import toolkit

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"

# AddressSanitizer and ThreadSanitizer cannot share a program, so everything is built twice.
SANITIZERS = {"memory": "-fsanitize=address,undefined", "races": "-fsanitize=thread"}
KERNEL_FLAGS = [
    *["-std=c++17", "-Og", "-g1", "-fPIC", "-fno-exceptions", "-fno-strict-aliasing", "-w"],
    *["-fno-sanitize=null,pointer-overflow,vptr,object-size", "-fno-sanitize-recover=all"],
    *["-fno-sanitize-address-use-after-scope", "--param=asan-instrumentation-with-call-threshold=0"],
    # Compiling takes longer than running. The guard leaves out <cmath>'s special functions, whose templates
    # g++ would otherwise instantiate again after each load of the precompiled header.
    *["-fno-inline", "--param=tsan-instrument-func-entry-exit=0", "-D_GLIBCXX_BITS_SPECFUN_H"],
]
# The sanitizers intercept memcpy, so the machine's own loops must not turn into calls to it.
MACHINE_FLAGS = ["-std=c++17", "-O2", "-fno-tree-loop-distribute-patterns", "-fcf-protection=none"]
MACHINE_SOURCES = ["collectives.cpp", "scheduler.cpp", "server.cpp"]

# Each `__shared__` variable is a zero-initialised static variable of a function.
_SHARED_SYMBOL = re.compile(r"^([0-9a-f]+) ([0-9a-f]+) b _ZZ", re.MULTILINE)


class Library(NamedTuple):
    """One kernel, built for one sanitizer."""

    path: Path
    static_shared: list[tuple[int, int]]  # offset in the library, and bytes


def server(sanitizer):
    """Return the path of the program that runs kernels."""

    def compile_into(path):
        flags = [*MACHINE_FLAGS, *["-DDETECT_RACES"] * (sanitizer == "races")]
        machine = path.with_suffix(".o")
        _run("g++", *flags, "-r", *[HERE / name for name in MACHINE_SOURCES], "-o", machine)
        _run("g++", SANITIZERS[sanitizer], "-rdynamic", "-Wl,--no-as-needed", machine, "-ldl", "-o", path)

    return _cached(_folder(sanitizer) / "server", compile_into)


@functools.cache
def library(source, expression, sanitizer):
    """Build the instantiation ``expression`` of a kernel in ``source``."""
    # Internal linkage lets AddressSanitizer guard the `__shared__` arrays of templates.
    text = f"namespace {{\n{source}\n}}\nEXPORT_KERNEL({expression})\n"

    def compile_into(path):
        unit = path.with_suffix(".cpp")
        unit.write_text(text)
        _run("g++", *_kernel_flags(sanitizer), "-include", _prelude(sanitizer), "-c", unit, "-o", f"{path}.o")
        # The server brings the sanitizer's runtime; leaving it out here makes linking much faster.
        _run("g++", "-shared", "-nostdlib", f"{path}.o", "-o", path)
        Path(f"{path}.o").unlink()

    path = _cached(_folder(sanitizer) / f"{_digest(text)}.so", compile_into)
    symbols = _SHARED_SYMBOL.findall(_run("nm", "--print-size", path))
    return Library(path, [(int(offset, 16), int(size, 16)) for offset, size in symbols])


def _prelude(sanitizer):
    def compile_into(path):
        _run("g++", *_kernel_flags(sanitizer), "-x", "c++-header", HERE / "prelude.h", "-o", path)

    return _cached(_folder(sanitizer) / "prelude.h.gch", compile_into).with_suffix("")


def _kernel_flags(sanitizer):
    return [SANITIZERS[sanitizer], *KERNEL_FLAGS, *toolkit.include_flags()]


@functools.cache
def _folder(sanitizer):
    own_files = sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp"), Path(__file__)])
    inputs = [_run("g++", "--version"), *toolkit.include_flags(), *map(Path.read_text, own_files)]
    folder = CACHE / f"{sanitizer}-{_digest(''.join(inputs))}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _cached(path, compile_into):
    """Make ``path`` once, even when several test processes want it."""
    if not path.exists():
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial = path.with_name(f"{path.stem}.partial")
                compile_into(partial)
                partial.rename(path)
    return path


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout
