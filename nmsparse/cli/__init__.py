"""The `nmsparse` command."""

import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .._core.extras import needs_extra
from .terminal import complain

__all__ = ["main"]

_INTERRUPTED = 130  # what a shell reports for Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    try:
        with _telling_ctrl_c_apart():
            with needs_extra("cli", "the nmsparse command"):
                from .app import run
            return run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt as error:
        complain("interrupted", *getattr(error, "__notes__", ["stopped by Ctrl-C"]))
        return _INTERRUPTED
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        complain("error", str(error) or "out of memory", *getattr(error, "__notes__", []))
        return 1


@contextmanager
def _telling_ctrl_c_apart() -> Iterator[None]:
    """A compiled library that Ctrl-C stops in mid import raises an error of its own; undo that."""
    presses = []

    def on_ctrl_c(*_: object) -> None:
        presses.append(True)
        raise KeyboardInterrupt

    is_ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if is_ours:
        signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield
    except Exception as error:
        if presses:
            raise KeyboardInterrupt from error
        raise
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
