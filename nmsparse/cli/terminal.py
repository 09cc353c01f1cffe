"""Terminal output in which names and paths stay plain text."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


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


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A `progress(done, total)` callback that draws on standard error if that is a terminal."""
    console = Console(stderr=True)
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
