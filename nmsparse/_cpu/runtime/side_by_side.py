"""Compiling two kernels at once. Numba's lock lets threads only take turns, so a second process does one.

That process takes about a second to start, and hands its kernel over through the disk cache.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

import numba

from .numba_internals import compiler
from .threads import thread_count

_PROGRAM = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1]))()"
_SECONDS_TO_WAIT = 5


def compile_side_by_side(longer: Callable[[], object], shorter: Callable[[], object]) -> None:
    """Call ``longer``. If that has to compile, another process calls ``shorter``, which must pickle.

    Should that process fail, its kernel is compiled when it is first called, like any other.
    """
    # In a frozen or embedding program, the executable is that program.
    is_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
    helpers: list[subprocess.Popen[bytes]] = []

    def start_helper() -> None:
        if is_python and thread_count() > 1 and not helpers:
            with suppress(OSError):
                helpers.append(_start(shorter))

    token = compiler.before_compiling.set(start_helper)
    try:
        longer()
        for helper in helpers:
            with suppress(subprocess.TimeoutExpired):
                helper.wait(_SECONDS_TO_WAIT)
    finally:
        compiler.before_compiling.reset(token)
        for helper in helpers:
            helper.kill()
            helper.wait()


def _start(work: Callable[[], object]) -> subprocess.Popen[bytes]:
    """It imports what this process would, and uses the same cache."""
    command = [sys.executable, "-P", "-c", _PROGRAM, pickle.dumps(work).hex()]
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment = os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": numba.config.CACHE_DIR}
    return subprocess.Popen(command, env=environment, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
