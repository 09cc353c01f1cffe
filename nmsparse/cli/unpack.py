"""`nmsparse unpack`."""

import argparse

from ..checkpoint import unpack_checkpoint
from .flags import add_destination, add_source, keywords_for
from .progress import progress_bars
from .summary import show_conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_destination(parser)


def run(args: argparse.Namespace) -> int:
    with progress_bars() as on_step:
        options = keywords_for(unpack_checkpoint, args, on_step=on_step)
        report = unpack_checkpoint(args.source, args.destination, **options)
    show_conversion(report, args.destination)
    return 0
