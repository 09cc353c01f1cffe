"""Terminal output in which names and paths stay plain text."""

import sys
from collections.abc import Sequence


def printable(text: object) -> str:
    """The text with control characters, which a terminal would obey, written as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def say(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say_rows(rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns that are never wrapped or cut, so that they can be searched."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def complain(kind: str, *parts: object) -> None:
    """One line on standard error."""
    message = "; ".join(" ".join(str(part).splitlines()) for part in parts)
    print(f"{kind}: {printable(message)}", file=sys.stderr)
