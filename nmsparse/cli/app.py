"""Parsing the command line, and turning failures into one-line errors."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from . import check, prune, validate
from .terminal import complain

_COMMANDS = {
    "prune": (prune, "write a copy of a checkpoint with transposable N:M weights"),
    "check": (check, "check that a checkpoint's weights keep a transposable N:M pattern"),
    "validate": (validate, "check every kernel of every available device against the reference"),
}
_INTERRUPTED = 130  # what a shell reports for Ctrl-C


def run(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog="nmsparse", description="Transposable N:M sparsity for real models."
    )
    parser.add_argument("--version", action="version", version=f"nmsparse {__version__}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
            return _COMMANDS[args.command][0].run(args)
    except BrokenPipeError:  # as in `nmsparse prune --dry-run | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt as error:
        complain("interrupted", *getattr(error, "__notes__", ["stopped by Ctrl-C"]))
        return _INTERRUPTED
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        complain("error", str(error) or "out of memory", *getattr(error, "__notes__", []))
        return 1
