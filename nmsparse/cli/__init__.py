"""The `nmsparse` command."""

import argparse
import importlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .. import __version__
from .._core.extras import needs_extra
from .terminal import complain

__all__ = ["main"]

_INTERRUPTED = 130  # what a shell reports for Ctrl-C
_COMMANDS = {
    "prune": "write a copy of a checkpoint with transposable N:M weights",
    "check": "check that a checkpoint's weights keep their N:M pattern",
    "pack": "write a copy of a pruned checkpoint that stores only the kept weights",
    "unpack": "write a dense copy of a packed checkpoint, which loads without nmsparse",
    "validate": "check every kernel of every available device against the reference",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    try:
        with _telling_ctrl_c_apart():
            args = _parse(sys.argv[1:] if argv is None else argv)
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: complain("warning", message)
                return args.run(args)
    except BrokenPipeError:  # as in `nmsparse prune --dry-run | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt as error:
        complain("interrupted", *getattr(error, "__notes__", ["stopped by Ctrl-C"]))
        return _INTERRUPTED
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        complain("error", str(error) or "out of memory", *getattr(error, "__notes__", []))
        return 1


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """Only the chosen command's module is imported: each would add to the others' start-up."""
    parser = argparse.ArgumentParser(
        prog="nmsparse", description="Transposable N:M sparsity for real models."
    )
    parser.add_argument("--version", action="version", version=f"nmsparse {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv:
            with needs_extra("cli", "the nmsparse command"):
                module = importlib.import_module(f".{name}", __package__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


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
