"""`nmsparse check`."""

import argparse

from ..checkpoint.check import check_tensors
from ..checkpoint.read.history import sparse_tensors
from ..checkpoint.read.source import open_checkpoint
from .flags import add_pattern, add_selection, add_source
from .terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, "path", "PATH")
    add_pattern(parser)
    add_selection(parser)


def run(args: argparse.Namespace) -> int:
    n, m = args.pattern
    checkpoint = open_checkpoint(args.path, args.revision)
    globs = args.include, args.exclude
    sparse = sparse_tensors(checkpoint, (n, m), args.transposable, *globs, args.convolutions)
    broken = [name for name, is_sound in check_tensors(checkpoint, sparse).items() if not is_sound]
    for name in broken:
        say(f"not {n}:{m}  {name}")
    verdict = (
        f"FAILED: {len(broken)} of {len(sparse)} tensors are not"
        if broken
        else f"OK: all {len(sparse)} tensors are"
    )
    say(f"{verdict} {' or '.join(sorted({str(each.scheme) for each in sparse.values()}))}")
    return 1 if broken else 0
