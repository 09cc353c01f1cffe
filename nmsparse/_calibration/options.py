"""The options of calibration that can be checked with no model and no PyTorch."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .._core.checks import check_integer

MAX_STEPS = 1_000_000
WINDOWS_PER_STEP = 2

PROMPTS = "What is the capital of France?", "The capital of France is"
"""What the report shows a model's reply to, with a chat template and without. Never the user's text."""

OnStep = Callable[[str, int, int], None]
"""Told what is going on, and how much of it is done out of how much."""

SAMPLING, PRUNING, DISTILLING, COMPARING = "Sampling", "Pruning", "Distilling", "Comparing"
PACKING, UNPACKING = "Packing", "Unpacking"


class Options(NamedTuple):
    """The arguments of `prune_model` that have these names."""

    windows: int | None = None
    window_length: int | None = None
    self_calibration: bool = False
    distill: int = 0
    device: Any = None


def check_steps(steps: int) -> int:
    if not 0 <= check_integer("distill", steps) <= MAX_STEPS:
        raise ValueError(f"distill must be from 0 to {MAX_STEPS:,} steps, got {steps}")
    return int(steps)


def phase(on_step: OnStep | None, name: str) -> Callable[[int, int], None]:
    return lambda done, total: on_step(name, done, total) if on_step else None


def weight_counter(on_step: OnStep | None, total: int, earlier: Iterable[str] = ()) -> Callable[[str], None]:
    """A function to call with the name of each weight that has been pruned since, once or more."""
    done = set(earlier)
    report = phase(on_step, PRUNING)
    report(len(done), total)

    def count(name: str) -> None:
        if name not in done:
            done.add(name)
            report(len(done), total)

    return count
