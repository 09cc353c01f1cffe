"""`nmsparse pack`."""

import argparse

from ..checkpoint import pack_checkpoint
from .options import add_destination, add_pattern, add_selection, add_source, selection_in
from .progress import progress_bars
from .summary import show_conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_destination(parser)
    add_pattern(parser, default="the one in SRC's report")
    add_selection(parser, convolutions=False)


def run(args: argparse.Namespace) -> int:
    with progress_bars() as on_step:
        report = pack_checkpoint(
            args.source,
            args.destination,
            *(args.pattern or ()),
            transposable=False if args.ordinary else None,
            revision=args.revision,
            force=args.force,
            on_step=on_step,
            **selection_in(args),
        )
    show_conversion(report, args.destination)
    return 0
