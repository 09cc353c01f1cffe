"""Compiling two kernels at once. Numba's lock lets threads only take turns, so a second process does one.

That process takes about a second to start, and hands its kernel over through the disk cache.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from .threads import thread_count

_PROGRAM = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1]))()"
_SECONDS_TO_WAIT = 5


def compile_side_by_side(longer: Callable[[], object], shorter: Callable[[], object]) -> None:
    """Call ``longer``. If that has to compile, another process calls ``shorter``, which must pickle.

    Should that process fail, its kernel is compiled when it is first called, like any other.
    """
    with ExitStack() as stack:
        helper = _Helper(shorter, stack)
        with event.install_listener("numba:compile", helper):
            longer()
        if helper.process:
            with suppress(subprocess.TimeoutExpired):
                helper.process.wait(_SECONDS_TO_WAIT)


class _Helper(event.Listener):
    """Starts the process with the first compilation. It ends with the ``stack`` at the latest."""

    def __init__(self, work: Callable[[], object], stack: ExitStack) -> None:
        self._work, self._stack = work, stack
        # In a frozen or embedding program, the executable is that program.
        is_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
        self._may_start = is_python and thread_count() > 1
        self.process: subprocess.Popen[bytes] | None = None

    def on_start(self, _: Any) -> None:
        if self._may_start:
            self._may_start = False
            command = [sys.executable, "-P", "-c", _PROGRAM, pickle.dumps(self._work).hex()]
            paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
            environment = os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": numba.config.CACHE_DIR}
            silent: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            with suppress(OSError):
                self.process = self._stack.enter_context(subprocess.Popen(command, env=environment, **silent))
                self._stack.callback(self.process.kill)

    def on_end(self, _: Any) -> None:
        pass
