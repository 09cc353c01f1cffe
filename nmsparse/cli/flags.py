"""The options that the commands on checkpoints share."""

import argparse
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from .._core.scores import MAX_M

_PATTERN = re.compile(r"\s*(\d{1,9})\s*(?::|/|of)\s*(\d{1,9})\s*")


def parse_pattern(text: str) -> tuple[int, int]:
    """Read `8:16`, `2/4`, `2 of 4` and the like."""
    form = f"write N:M to keep N weights of every M, such as 2:4 or 8:16, with 1 <= N <= M <= {MAX_M}"
    match = _PATTERN.fullmatch(unicodedata.normalize("NFKC", text))
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a pattern; {form}")
    n, m = map(int, match.groups())
    if not 1 <= n <= m <= MAX_M:
        guess = f" (did you mean {m}:{n}?)" if 1 <= m < n <= MAX_M else ""
        raise argparse.ArgumentTypeError(f"{text!r} is out of range{guess}; {form}")
    return n, m


def add_source(parser: argparse.ArgumentParser, name: str = "source", metavar: str = "SRC") -> None:
    parser.add_argument(name, metavar=metavar, help="a .safetensors file, a model folder or a hub name")
    parser.add_argument("--revision", metavar="REV", help="a hub model's branch, tag or commit")


def add_destination(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", metavar="DST", help="a folder, or a .safetensors file if SRC is one")
    parser.add_argument("--force", action="store_true", help="replace a model that DST already holds")


def add_pattern(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """`default` says where the pattern comes from if it may be left out."""
    add, usual = parser.add_argument, f" (default: {default})" if default else ""
    add("--pattern", required=not default, type=parse_pattern, metavar="N:M", help=f"N of M are kept{usual}")
    one_way = "the pattern runs along each layer's inputs only, not both ways"
    add("--ordinary", dest="transposable", action="store_false", default=None, help=one_way)


def add_selection(parser: argparse.ArgumentParser, *, convolutions: bool = True) -> None:
    about = "A GLOB matches whole dotted parts of a tensor's name: mlp, layers.0, '*_proj'. Both repeat."
    add = parser.add_argument_group("selection", about).add_argument
    add("--include", action="append", default=[], metavar="GLOB", help="take only these tensors")
    add("--exclude", action="append", default=[], metavar="GLOB", help="leave these tensors alone")
    if convolutions:
        add("--convolutions", action="store_true", help="take convolutions too")


def keywords_for(function: Callable[..., Any], args: argparse.Namespace, **others: Any) -> dict[str, Any]:
    """The options that were given, for those of the function's keywords that have their names."""
    keywords = function.__kwdefaults__ or {}
    return {key: value for key, value in vars(args).items() if key in keywords and value is not None} | others
