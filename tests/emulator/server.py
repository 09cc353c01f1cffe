"""A process that runs kernels under one sanitizer. It dies at the first fault, and is started again."""

import atexit
import ctypes
import functools
import os
import select
import subprocess
import tempfile

from . import build
from .arena import Arena
from .errors import KernelFault

TIMEOUT_S = 120
SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0",
}


class Server:
    def __init__(self, sanitizer):
        self.sanitizer = sanitizer
        self.arena_file = ctypes.CDLL(None).memfd_create(b"arena", 0)  # conda's Python has none in `os`.
        self.process = None
        atexit.register(self._stop)

    def signature(self, library):
        """Return the types of a kernel's parameters, as prelude.h prints them."""
        return self._ask(f"describe {library.path}\n").split()

    def launch(self, library, grid, threads, args, shared):
        """Run a kernel on copies of its arrays, and return their bits by position."""
        arena = Arena(self.arena_file, args, shared)
        statics = [number for variable in library.static_shared for number in variable]
        numbers = [arena.size, *grid, threads, len(library.static_shared), *statics, *arena.describe()]
        self._ask(f"launch {library.path}\n{' '.join(map(str, numbers))}\n")
        return arena.take_arrays()

    def _ask(self, request):
        if self.process is None:
            self._start()
        answer = ""
        try:
            self.process.stdin.write(request)
            self.process.stdin.flush()
            if not select.select([self.process.stdout], [], [], TIMEOUT_S)[0]:
                raise KernelFault(f"the kernel did not end within {TIMEOUT_S} s")
            answer = self.process.stdout.readline()
        finally:
            report = "" if answer else self._stop()
        if not answer:
            raise KernelFault(report)
        return answer

    def _start(self):
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (it lives as long as the process)
        self.process = subprocess.Popen(
            # Older sanitizers cannot start when the system randomises many bits of each address.
            [*_without_address_randomisation(), build.server(self.sanitizer), str(self.arena_file)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            pass_fds=[self.arena_file],
            env=os.environ | SANITIZER_OPTIONS,
            text=True,
        )

    def _stop(self):
        """End the process, and return what it wrote to standard error."""
        if self.process is None:
            return ""
        process, self.process = self.process, None
        process.kill()
        process.communicate()
        with self.errors:
            self.errors.seek(0)
            return self.errors.read() or f"the emulator ended with status {process.returncode}"


@functools.cache
def _without_address_randomisation():
    command = ["setarch", "--addr-no-randomize"]
    return command if subprocess.run([*command, "true"], capture_output=True).returncode == 0 else []
