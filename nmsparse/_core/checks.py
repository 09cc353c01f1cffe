"""Argument checks that several public modules share."""

import operator
from collections.abc import Sequence
from typing import Any

from .scores import MAX_M


def check_integer(name: str, value: Any) -> int:
    """Return ``value`` as an ``int``; floats and booleans are refused."""
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, got {value!r}")


def some_of(names: Sequence[str], most: int = 6, rest: str = "more") -> str:
    """For a message: the first few, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} {rest}" if names[most:] else "")


def check_pattern(n: Any, m: Any) -> tuple[int, int]:
    """Return the N:M pattern as two ``int``s."""
    n, m = check_integer("n", n), check_integer("m", m)
    if not 1 <= n <= m <= MAX_M:
        raise ValueError(
            f"the pattern needs 1 <= n <= m <= {MAX_M}, got n={n}, m={m} (n weights are kept of every m)"
        )
    return n, m


def check_divisible(shape: tuple[int, ...], axes: list[int], m: int, pad: bool) -> None:
    """Refuse a ``w`` whose groups along these axes would be cut by its edge, unless ``pad``."""
    for axis in axes:
        if shape[axis] % m and not pad and 0 not in shape:
            raise ValueError(
                f"w has shape {shape}, and {shape[axis]} is not a multiple of m={m}; "
                "pass pad=True to pad it with zeros"
            )
