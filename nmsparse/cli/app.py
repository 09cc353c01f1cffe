"""Parsing the command line, and running the chosen command."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from .terminal import complain

_COMMANDS = {
    "prune": "write a copy of a checkpoint with transposable N:M weights",
    "check": "check that a checkpoint's weights keep their N:M pattern",
    "pack": "write a copy of a pruned checkpoint that stores only the kept weights",
    "unpack": "write a dense copy of a packed checkpoint, which loads without nmsparse",
    "validate": "check every kernel of every available device against the reference",
}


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
            module = importlib.import_module(f".{name}", __package__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def run(argv: Sequence[str]) -> int:
    try:
        args = _parse(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
            return args.run(args)
    except BrokenPipeError:  # as in `nmsparse prune --dry-run | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
