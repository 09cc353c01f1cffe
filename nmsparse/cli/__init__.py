"""The `nmsparse` command."""

import sys
from collections.abc import Sequence

from .._extras import needs_extra

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    try:
        with needs_extra("cli", "the nmsparse command"):
            from .app import run
    except ModuleNotFoundError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return run(argv)
