"""`nmsparse unpack`."""

import argparse

from ..checkpoint import unpack_checkpoint
from .options import add_destination, add_source
from .progress import progress_bars
from .summary import show_conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_destination(parser)


def run(args: argparse.Namespace) -> int:
    with progress_bars() as on_step:
        report = unpack_checkpoint(
            args.source, args.destination, revision=args.revision, force=args.force, on_step=on_step
        )
    show_conversion(report, args.destination)
    return 0
