"""`nmsparse check`."""

import argparse

from ..checkpoint import check_checkpoint
from .options import add_pattern_and_selection, selection_in
from .terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a .safetensors file, a model folder or a hub name")
    add_pattern_and_selection(parser)


def run(args: argparse.Namespace) -> int:
    n, m = args.pattern
    results = check_checkpoint(args.path, n, m, **selection_in(args))
    broken = [name for name, is_sound in results.items() if not is_sound]
    for name in broken:
        say(f"not {n}:{m}  {name}")
    verdict = (
        f"FAILED: {len(broken)} of {len(results)} tensors are not"
        if broken
        else f"OK: all {len(results)} tensors are"
    )
    say(f"{verdict} transposable {n}:{m}")
    return 1 if broken else 0
