"""`nmsparse pack`."""

import argparse

from ..checkpoint import pack_checkpoint
from .flags import add_destination, add_pattern, add_selection, add_source, keywords_for
from .progress import progress_bars
from .summary import show_conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_destination(parser)
    add_pattern(parser, default="the one in SRC's report")
    add_selection(parser, convolutions=False)


def run(args: argparse.Namespace) -> int:
    with progress_bars() as on_step:
        options = keywords_for(pack_checkpoint, args, on_step=on_step)
        report = pack_checkpoint(args.source, args.destination, *(args.pattern or ()), **options)
    show_conversion(report, args.destination)
    return 0
