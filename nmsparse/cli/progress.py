"""How far a command is, and how long it has left."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 60


class _Pace:
    """Judged from each phase's first report on, since a resumed job starts with work done."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, int]] = {}

    def time_left(self, phase: str, done: int, total: int) -> str:
        start, done_before = self._starts.setdefault(phase, (time.monotonic(), done))
        if not done_before < done < total:
            return ""
        seconds = (time.monotonic() - start) * (total - done) / (done - done_before)
        return f"{timedelta(seconds=round(seconds))} left"


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """An `on_step` callback for standard error: bars on a terminal, and else a line a minute."""
    console, pace, last_line = Console(stderr=True), _Pace(), time.monotonic()

    def write_line(phase: str, done: int, total: int) -> None:
        nonlocal last_line
        left = pace.time_left(phase, done, total)
        if left and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            print(f"{phase}: {done}/{total}, {left}", file=sys.stderr, flush=True)
            last_line = time.monotonic()

    if not console.is_terminal:  # even a disabled bar prints a blank line in some releases of rich
        yield write_line
        return
    label, left = TextColumn("{task.description}"), TextColumn("{task.fields[left]}")
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), left
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        tasks = {"": bars.add_task("Starting", total=None, left="")}

        def draw(phase: str, done: int, total: int) -> None:
            if "" in tasks:
                bars.remove_task(tasks.pop(""))
            if phase not in tasks:
                tasks[phase] = bars.add_task(phase, total=total, left="")
            bars.update(tasks[phase], completed=done, total=total, left=pace.time_left(phase, done, total))

        yield draw
